# crun 1.26 changed when it makes mounts read-only, so the tests run on a version from each side.
OLDER_CRUN := $(TOOLS)/crun-1.23.1
CRUN := $(TOOLS)/crun-1.27
# conda-forge builds crun without the kernel's new mount API, which it needs to give devices to
# a user namespace. Debian's build has it.
DEBIAN_CRUN := $(TOOLS)/debian-crun

ENGINE_TOOLS += $(OLDER_CRUN)/bin/crun $(CRUN)/bin/crun $(DEBIAN_CRUN)/bin/crun
ENGINE_FLAGS += -cruns='$(OLDER_CRUN) $(CRUN) $(DEBIAN_CRUN)'

$(TOOLS)/crun-%/bin/crun:
	$(call conda-create,$(TOOLS)/crun-$*,crun=$*)

$(DEBIAN_CRUN)/bin/crun:
	rm -rf $(DEBIAN_CRUN) && mkdir -p $(@D)
	cd $(DEBIAN_CRUN) && apt-get download crun libyajl2 && for package in *.deb; do dpkg --extract $$package . && rm $$package || exit; done
	printf '#!/bin/sh\nusr=$$(dirname "$$(realpath "$$0")")/../usr\nLD_LIBRARY_PATH=$$usr/lib/%s-linux-gnu exec "$$usr/bin/crun" "$$@"\n' $$(uname -m) \
		| install -m 755 /dev/stdin $@
