PODMAN_VERSION := 5.8.2
PODMAN := $(TOOLS)/podman-$(PODMAN_VERSION)

ENGINE_TOOLS += $(PODMAN)/bin/podman
ENGINE_FLAGS += -podman=$(PODMAN) -podman-crun=$(ENGINES_CRUN)

$(TOOLS)/podman-%/bin/podman:
	$(call conda-create,$(TOOLS)/podman-$*,podman=$*)
