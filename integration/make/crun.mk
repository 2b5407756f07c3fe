# crun 1.26 changed when it makes mounts read-only, so the tests run on a version from each side.
OLDER_CRUN := $(TOOLS)/crun-1.23.1
CRUN := $(TOOLS)/crun-1.27
# conda-forge builds crun without the kernel's new mount API, which it needs to give devices to
# a user namespace, and without eBPF, which it needs for device rules on cgroup v2. Debian's
# build has both.
DEBIAN_CRUN := $(TOOLS)/debian-crun
HAS_ONLY_CGROUP_V2 := $(wildcard /sys/fs/cgroup/cgroup.controllers)
CRUNS := $(if $(HAS_ONLY_CGROUP_V2),,$(OLDER_CRUN) $(CRUN)) $(DEBIAN_CRUN)
# The one that Podman and CRI-O use. Podman 5 needs a newer crun than that of Debian 12.
ENGINES_CRUN := $(if $(HAS_ONLY_CGROUP_V2),$(DEBIAN_CRUN),$(CRUN))

test-kubernetes: $(ENGINES_CRUN)/bin/crun

ENGINE_TOOLS += $(CRUNS:=/bin/crun)
ENGINE_FLAGS += -cruns='$(CRUNS)'

.PHONY: test-crun-cgroup2

test-crun-cgroup2: build $(BED_TOOLS) $(DEBIAN_CRUN)/bin/crun $(TOOLS)/guest/boot ## Run the crun tests on Debian's kernel with cgroup v2; needs qemu-system-x86 and kmod
	$(GO) test -c -tags integration,engines -o $(TOOLS)/engines.test ./integration
	cd integration && ./vm.sh $(TOOLS)/guest $(TOOLS)/engines.test -test.v -test.parallel=1 -test.run='^TestEngineCrun.*($(RUN))' $(BED) -cruns=$(DEBIAN_CRUN) -limit=20m

$(TOOLS)/crun-%/bin/crun:
	$(call conda-create,$(TOOLS)/crun-$*,crun=$*)

$(DEBIAN_CRUN)/bin/crun:
	rm -rf $(DEBIAN_CRUN) && mkdir -p $(@D)
	cd $(DEBIAN_CRUN) && apt-get download crun libyajl2 && for package in *.deb; do dpkg --extract $$package . && rm $$package || exit; done
	printf '#!/bin/sh\nusr=$$(dirname "$$(realpath "$$0")")/../usr\nLD_LIBRARY_PATH=$$usr/lib/%s-linux-gnu exec "$$usr/bin/crun" "$$@"\n' $$(uname -m) \
		| install -m 755 /dev/stdin $@
