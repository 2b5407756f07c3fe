CRIO_VERSION := 1.34.0
CONMON_VERSION := 2.2.0
CRIO := $(TOOLS)/crio-$(CRIO_VERSION)
CONMON := $(TOOLS)/conmon-$(CONMON_VERSION)

ENGINE_TOOLS += $(CRIO)/crio $(CONMON)/bin/conmon
ENGINE_FLAGS += -crio=$(CRIO) -conmon=$(CONMON) -crio-crun=$(ENGINES_CRUN)

# The tags leave out what needs the C libraries of GPGME and btrfs. pinns makes a pod's namespaces.
$(TOOLS)/crio-%/crio:
	$(call checkout,github.com/cri-o/cri-o@v$*)
	$(CC) -O2 -o $(@D)/pinns $(@D)/src/pinns/src/*.c
	cd $(@D)/src && CGO_ENABLED=1 $(GO) build -mod=mod -tags containers_image_openpgp,containers_image_ostree_stub,exclude_graphdriver_btrfs \
		-ldflags '-s -w' -o $@ ./cmd/crio
	rm -rf $(@D)/src

$(TOOLS)/conmon-%/bin/conmon:
	$(call conda-create,$(TOOLS)/conmon-$*,conmon=$*)
