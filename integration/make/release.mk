# Building, checking and publishing a release.

HELM_VERSION := 4.2.0
CRANE_VERSION := 0.21.6
# The hook needs openat2, which qemu-user has had since 9.2. This build can also pass each execve
# to a program of our choice, so that no binfmt handler is needed.
QEMU_VERSION := 10.2.2
HELM := $(TOOLS)/helm-$(HELM_VERSION)/bin/helm
CRANE := $(TOOLS)/crane-$(CRANE_VERSION)/bin/crane
QEMU_USER := $(TOOLS)/qemu-aarch64-$(QEMU_VERSION)/bin/qemu-execve-aarch64

# The charts and the images are built for this repository. The device plugin's image gets "-device-plugin" appended.
IMAGE_REPOSITORY ?= localhost/nvshim
SOURCE_URL ?=
RELEASE := bin/release
RELEASE_ARCHS := amd64 arm64
# Helm needs a semantic version, which marks a pre-release with "-" where dpkg and rpm have "~".
SEMANTIC_VERSION = $(subst ~,-,$(VERSION))
# A tag cannot contain "+". Helm makes the same replacement when it pushes a chart.
IMAGE_TAG = $(subst +,_,$(SEMANTIC_VERSION))

.PHONY: release publish test-release test-arm64

# The files are gathered in a new folder, so that a failure leaves no half of a release. Their names
# get "-" in place of "~". GitHub would rename such a file, and SHA256SUMS would no longer match.
release: $(HELM) $(foreach arch,$(RELEASE_ARCHS),$(call sysroot-for,$(arch))) ## Build the packages, charts, images, SBOM, notices and checksums into bin/release/; needs micromamba and aarch64-linux-gnu-gcc
	rm -rf $(RELEASE).new && mkdir -p $(RELEASE).new
	for arch in $(RELEASE_ARCHS); do \
		$(MAKE) package PACKAGE_ARCH=$$arch PACKAGES=$(RELEASE).new/$$arch || exit; \
		for file in $(RELEASE).new/$$arch/containerd-*; do mv "$$file" $(RELEASE).new/$$(basename "$$file" | tr '~' -) || exit; done; \
		rm -r $(RELEASE).new/$$arch; \
	done
	$(GO) run ./integration/release files -output $(RELEASE).new -version $(SEMANTIC_VERSION) -tag $(IMAGE_TAG) -revision $(REVISION) \
		-epoch $(SOURCE_DATE_EPOCH) -repository '$(IMAGE_REPOSITORY)' -source '$(SOURCE_URL)' -glibc $(GLIBC_VERSION)-$(GLIBC_RELEASE) \
		$(foreach arch,$(RELEASE_ARCHS),bin/staging/$(arch)/usr/bin=$(call sysroot-for,$(arch)))
	for chart in $(dir $(wildcard contrib/helm/*/Chart.yaml)); do \
		HELM=$(HELM) SOURCE_DATE_EPOCH=$(SOURCE_DATE_EPOCH) \
			contrib/packaging/chart.sh $$chart $(RELEASE).new $(SEMANTIC_VERSION) '$(IMAGE_REPOSITORY)' $(IMAGE_TAG) || exit; \
	done
	cd $(RELEASE).new && LC_ALL=C sh -c 'sha256sum -- * >SHA256SUMS'
	rm -rf $(RELEASE) && mv $(RELEASE).new $(RELEASE)

publish: $(CRANE) $(HELM) ## Push the images in bin/release/ to their repository, and the charts to CHART_REGISTRY
	CRANE=$(CRANE) HELM=$(HELM) contrib/packaging/publish.sh $(RELEASE) \
		'$(or $(CHART_REGISTRY),$(error name a registry and a path for the charts, as in CHART_REGISTRY=registry.example/charts))'

# The version has every character that a package, a chart or a tag treats specially. The registry
# is one that the test starts in its own network namespace.
test-release: build $(BED_TOOLS) $(CRANE) $(QEMU_USER) ## Build a release into bin/test-release/, check its files, and publish it to a private registry; needs x86-64 and rpm
	$(MAKE) release RELEASE=bin/test-release VERSION=1.2.3~rc.1+git4.gabcdef0 \
		IMAGE_REPOSITORY=127.0.0.1:5000/acme/nvshim SOURCE_URL=https://example.com/acme/nvshim
	$(BED_TEST) -tags integration,release -run '^TestRelease.*($(RUN))' -args $(BED) -helm=$(HELM) -crane=$(CRANE) \
		-qemu=$(QEMU_USER) -old-glibc=$(call sysroot-for,amd64)

test-arm64: build $(BED_TOOLS) $(QEMU_USER) ## Run the arm64 programs and the hook's unit tests under qemu-user; needs x86-64, micromamba and aarch64-linux-gnu-gcc
	$(MAKE) portable PACKAGE_ARCH=arm64 DRA_PROGRAM=
	CGO_ENABLED=0 GOARCH=arm64 $(GO) test -c -o bin/portable/arm64/tests/ ./gpu/internal/linker/... ./gpu/internal/hook/...
	$(BED_TEST) -tags integration,release -run '^TestArm64.*($(RUN))' -args $(BED) -qemu=$(QEMU_USER) -old-glibc=$(call sysroot-for,arm64)

$(QEMU_USER):
	$(call conda-create,$(TOOLS)/qemu-aarch64-$(QEMU_VERSION),qemu-execve-aarch64=$(QEMU_VERSION) $(SYSROOT_PACKAGE_aarch64))

$(HELM):
	$(call conda-create,$(TOOLS)/helm-$(HELM_VERSION),kubernetes-helm=$(HELM_VERSION))

$(CRANE):
	$(call conda-create,$(TOOLS)/crane-$(CRANE_VERSION),crane=$(CRANE_VERSION))
