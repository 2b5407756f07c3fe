# crun 1.26 changed when it makes mounts read-only, so the tests run on a version from each side.
OLDER_CRUN := $(TOOLS)/crun-1.23.1
CRUN := $(TOOLS)/crun-1.27

$(TOOLS)/crun-%/bin/crun:
	$(call conda-create,$(TOOLS)/crun-$*,crun=$*)
