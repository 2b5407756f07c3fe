PREFIX ?= /usr/local
DESTDIR ?=
GO ?= go
SUDO ?= $(if $(filter 0,$(shell id -u)),,sudo)

VERSION ?= $(shell contrib/packaging/version.sh)
REVISION ?= $(shell git rev-parse --verify --quiet HEAD 2>/dev/null || echo unknown)
# Packages and images carry the time of the commit, so that building it again gives the same bytes.
SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || date +%s)

# What the demo and the tests run on. Each is built once, into .tools.
CONTAINERD_VERSION ?= 2.4.2
RUNC_VERSION ?= 1.5.3
OLDER_CONTAINERD_VERSIONS := 1.6.38 1.7.32 2.2.10
OLDER_RUNC_VERSION := 1.1.15
# The last runc that drops, under any systemd, a device that has no /dev/char link.
FORGETFUL_RUNC_VERSION := 1.1.5
KUBERNETES_VERSION := 1.34.3
CRITEST_VERSION := 1.37.0
TOOLKIT_VERSION := 1.20.2
# Each of NVIDIA's driver branches comes from the Debian suite that has it.
DRIVER_BRANCHES := 535 550
DEBIAN_SUITE_535 := bookworm
DEBIAN_SUITE_550 := trixie
# The first runs on both branches, and the second only on 535.
CUDA_COMPAT_VERSIONS := 575.57.08 595.45.04
NFPM_VERSION := 2.48.0
# That of RHEL 8. The builds of conda-forge's sysroots named here repack this release of AlmaLinux's package.
GLIBC_VERSION := 2.28
GLIBC_RELEASE := 236.el8_9.13
SYSROOT_PACKAGE_x86_64 := sysroot_linux-64=$(GLIBC_VERSION)=h4ee821c_9
SYSROOT_PACKAGE_aarch64 := sysroot_linux-aarch64=$(GLIBC_VERSION)=h585391f_9
GOLANGCI_LINT_VERSION := 2.15.0
ACTIONLINT_VERSION := 1.7.12
GOVULNCHECK_VERSION := 1.11.0

TOOLS := $(CURDIR)/.tools
CONTAINERD := $(TOOLS)/containerd-$(CONTAINERD_VERSION)
RUNC := $(TOOLS)/runc-$(RUNC_VERSION)
JUDGES := $(TOOLS)/judges-$(CONTAINERD_VERSION)-$(RUNC_VERSION)-$(CRITEST_VERSION)
KUBERNETES_PROGRAMS := etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm
# Empty if they are all on PATH, or if there is no micromamba to install them with.
KUBERNETES := $(if $(shell for program in $(KUBERNETES_PROGRAMS); do command -v $$program >/dev/null || echo missing; done),$(if $(shell command -v micromamba)$(wildcard $(TOOLS)/kubernetes-$(KUBERNETES_VERSION)),$(TOOLS)/kubernetes-$(KUBERNETES_VERSION)/bin))
GOLANGCI_LINT := $(TOOLS)/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
ACTIONLINT := $(TOOLS)/actionlint-$(ACTIONLINT_VERSION)/actionlint
GOVULNCHECK := $(TOOLS)/govulncheck-$(GOVULNCHECK_VERSION)/govulncheck

TOOLKIT := $(TOOLS)/toolkit-$(TOOLKIT_VERSION)
NFPM := $(TOOLS)/nfpm-$(NFPM_VERSION)/nfpm
DRIVERS := $(DRIVER_BRANCHES:%=$(TOOLS)/driver-%)
CUDA_COMPAT := $(CUDA_COMPAT_VERSIONS:%=$(TOOLS)/cuda-compat-%/cuda-compat)

BIN := bin
PACKAGES := bin/packages
PROGRAMS := $(BIN)/containerd-shim-nvidia-v2 $(BIN)/nvshim
# Only this program links client-go, which takes minutes to compile for each new set of flags.
# DRA_PROGRAM= leaves it out.
DRA_PROGRAM := $(BIN)/nvshim-dra
DRA_TAGS := grpcnotrace
INSTALLED := $(PROGRAMS) $(DRA_PROGRAM)
# Under these names, the shim acts as an OCI runtime.
WRAPPERS := nvshim-runc nvshim-runc-docker
SHIM_TAGS := no_grpc
NVSHIM_TAGS := netgo,osusergo,grpcnotrace
LDFLAGS := -s -w -X nvshim/cmd/internal/version.Version=$(VERSION) -X nvshim/cmd/internal/version.Revision=$(REVISION)
PRODUCT := $(CURDIR)/bin
BED = -product=$(PRODUCT) -containerd=$(CONTAINERD) -runc=$(RUNC)
BED_TOOLS = $(CONTAINERD)/containerd $(RUNC)/runc
BED_TEST = $(GO) test -count=1 -v -timeout=0 -exec '$(SUDO)' ./integration
# The tests whose outcome depends most on the versions of containerd and runc.
MATRIX_TESTS := ItsLife|ReachesItsGPU|Restart|IsAway|Killed|Pod|Handler|Options|ReachRunc|UserNamespace|OneByOne|Signals|SharedPID|Terminal|CtrGpus|Wrapper
# Those that depend on the cgroup version and its controllers.
CGROUP_TESTS := ItsLife|ReachesItsGPU|Stats|OOM|Update|Signals|EveryForm

# Extracts the sources of the git revision FROM into $(TOOLS)/earlier.
define extract-from
	git rev-parse --verify --quiet '$(or $(FROM),$(error name a git revision, as in FROM=main))^{commit}'
	rm -rf $(TOOLS)/earlier && mkdir -p $(TOOLS)/earlier
	git archive '$(FROM)' | tar -x -C $(TOOLS)/earlier
endef

# Installs the packages $(2) from conda-forge into the folder $(1).
conda-create = micromamba create --yes --quiet --prefix $(1) --override-channels --channel conda-forge $(2)

# go-nvml binds the functions that NVIDIA has deprecated too.
export CGO_CFLAGS := $(or $(CGO_CFLAGS),-O2 -g) -Wno-deprecated-declarations

.PHONY: api-snapshot bench portable package test-package image image-next manifests test-kubernetes test-driver build build-arm64 install demo test test-unit test-integration test-matrix test-race test-systemd test-cgroup2 test-upgrade test-gpu fuzz test-checkpoint conformance soak lint vuln clean help FORCE

build: $(INSTALLED) ## Build the shim, nvshim, nvshim-dra and nvshim-runc into bin/
	for name in $(WRAPPERS); do ln -sfn containerd-shim-nvidia-v2 $(BIN)/$$name || exit; done

build-arm64: ## Cross-compile the shim and nvshim into bin/arm64/; needs aarch64-linux-gnu-gcc
	GOARCH=arm64 CC=aarch64-linux-gnu-gcc $(MAKE) build BIN=bin/arm64 DRA_PROGRAM=

$(BIN)/containerd-shim-nvidia-v2: FORCE
	CGO_ENABLED=0 $(GO) build -trimpath -tags $(SHIM_TAGS) -ldflags '$(LDFLAGS)' -o $@ ./cmd/containerd-shim-nvidia-v2

# NVML's symbols are bound when they are first called, whatever the toolchain's default.
$(BIN)/nvshim: FORCE
	CGO_ENABLED=1 $(GO) build -trimpath -tags $(NVSHIM_TAGS) -ldflags '$(LDFLAGS) -extldflags=-Wl,-z,lazy' -o $@ ./cmd/nvshim

$(BIN)/nvshim-dra: FORCE
	CGO_ENABLED=0 $(GO) build -trimpath -tags $(DRA_TAGS) -ldflags '$(LDFLAGS)' -o $@ ./cmd/nvshim-dra

# The nvshim that prints the completions, which a cross-compiled one cannot do.
RUNNABLE_NVSHIM = $(BIN)/nvshim
# sudo's PATH seldom has Go, and then what is in bin/ is installed as it is. Each
# program is renamed into place, because running shims execute it as their hook.
install: $(if $(shell command -v $(GO)),build,$(filter-out $(wildcard $(INSTALLED)),$(INSTALLED))) ## Install the programs, units, manual and completions under DESTDIR and PREFIX (/usr/local)
	install -d '$(DESTDIR)$(PREFIX)/bin'
	for program in $(notdir $(INSTALLED)); do \
		target='$(DESTDIR)$(PREFIX)/bin/'$$program; \
		install -m 755 $(BIN)/$$program "$$target.new" && mv -f "$$target.new" "$$target" || exit; \
	done
	for name in $(WRAPPERS); do ln -sfn containerd-shim-nvidia-v2 '$(DESTDIR)$(PREFIX)/bin/'$$name || exit; done
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/lib/systemd/system' contrib/systemd/*.service
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/share/doc/containerd-shim-nvidia/docs' docs/*
	for file in README.md $$(find contrib/containerd contrib/crio contrib/docker contrib/helm contrib/kubernetes contrib/monitoring -type f); do \
		install -D -m 644 $$file '$(DESTDIR)$(PREFIX)/share/doc/containerd-shim-nvidia/'$$file || exit; \
	done
	for script in bash:bash-completion/completions/nvshim zsh:zsh/site-functions/_nvshim fish:fish/vendor_completions.d/nvshim.fish; do \
		text=$$($(RUNNABLE_NVSHIM) completion $${script%%:*}) && printf '%s\n' "$$text" | install -D -m 644 /dev/stdin '$(DESTDIR)$(PREFIX)/share/'$${script#*:} || exit; \
	done

# The kernel's and gcc's names for Go's architectures.
MACHINE_amd64 := x86_64
MACHINE_arm64 := aarch64
NATIVE_ARCH := $(if $(filter aarch64,$(shell uname -m)),arm64,amd64)
# Linked against the glibc of this sysroot, nvshim also runs where glibc is older than this machine's.
sysroot-for = $(TOOLS)/glibc-$(GLIBC_VERSION)-$(GLIBC_RELEASE)/$(MACHINE_$(1))/$(MACHINE_$(1))-conda-linux-gnu/sysroot
gcc-for = $(if $(filter $(NATIVE_ARCH),$(1)),gcc,$(MACHINE_$(1))-linux-gnu-gcc)

PACKAGE_ARCH := $(NATIVE_ARCH)
STAGING := bin/staging/$(PACKAGE_ARCH)
# Empty if there is no micromamba to install it with.
SYSROOT := $(if $(shell command -v micromamba)$(wildcard $(call sysroot-for,$(PACKAGE_ARCH))),$(call sysroot-for,$(PACKAGE_ARCH)))
# The settings with which make builds the programs of the packages, into bin/portable/. They get no
# build id, because Go's depends on the path of the sysroot, and so on that of the checkout.
PORTABLE = BIN=bin/portable/$(PACKAGE_ARCH) GOARCH=$(PACKAGE_ARCH) LDFLAGS='$(LDFLAGS) -buildid=' \
	CC='$(call gcc-for,$(PACKAGE_ARCH))$(if $(SYSROOT), --sysroot=$(SYSROOT) -B$(SYSROOT)/usr/lib64 -L$(SYSROOT)/usr/lib64 -L$(SYSROOT)/lib64)'

portable: $(SYSROOT)
	$(MAKE) build $(PORTABLE)

package: $(NFPM) $(SYSROOT) ## Build a .deb, an .rpm, a tarball and their checksums into bin/packages/; PACKAGE_ARCH=arm64 cross-compiles
	$(if $(filter-out $(NATIVE_ARCH),$(PACKAGE_ARCH)),$(MAKE) portable PACKAGE_ARCH=$(NATIVE_ARCH))
	rm -rf $(STAGING)
	$(MAKE) install $(PORTABLE) RUNNABLE_NVSHIM=bin/portable/$(NATIVE_ARCH)/nvshim DESTDIR=$(STAGING) PREFIX=/usr
	$(GO) run ./integration/release notices $(STAGING)/usr/bin >$(STAGING)/usr/share/doc/containerd-shim-nvidia/THIRD-PARTY-NOTICES.txt
	NFPM=$(NFPM) SOURCE_DATE_EPOCH=$(SOURCE_DATE_EPOCH) contrib/packaging/pack.sh $(STAGING) $(PACKAGES) $(VERSION) $(PACKAGE_ARCH) $(GLIBC_VERSION)

IMAGE ?= localhost/nvshim-device-plugin:local
# Packs the programs in the folder $(1) as the image localhost/nvshim:$(2).
pack-nvshim-image = $(GO) run ./integration/pluginimage -nvshim $(1)/nvshim -shim $(1)/containerd-shim-nvidia-v2 -dra $(1)/nvshim-dra -name localhost/nvshim:$(2) -output $(1)/nvshim.tar
image: build ## Pack the OCI images bin/nvshim.tar, named localhost/nvshim:local, and bin/device-plugin.tar, named IMAGE
	$(call pack-nvshim-image,$(BIN),local)
	$(GO) run ./integration/pluginimage -nvshim $(BIN)/nvshim -name $(IMAGE) -output $(BIN)/device-plugin.tar

image-next: ## Pack bin/next/nvshim.tar, named localhost/nvshim:next, which the tests upgrade to
	$(MAKE) build BIN=bin/next VERSION=999.0.0
	$(call pack-nvshim-image,bin/next,next)

manifests: $(KUBERNETES:=/kubelet) ## Render contrib/kubernetes/device-plugin.yaml from the Helm chart
	$(KUBERNETES:=/)helm template nvshim contrib/helm/nvshim-device-plugin --namespace kube-system --set runtimeClass.create=false \
		| sed '/^# Source/d' >contrib/kubernetes/device-plugin.yaml

demo: build $(BED_TOOLS) ## Run a GPU container on a private containerd
	$(GO) build -o $(TOOLS)/demo ./integration/demo
	$(SUDO) $(TOOLS)/demo $(BED)

test: test-unit test-integration test-kubernetes ## Run the unit, integration and Kubernetes tests

# The packages that link client-go are tested with the flags of nvshim-dra, so that it is not compiled again.
DRA_PACKAGES := nvshim/cmd/nvshim-dra nvshim/cmd/internal/draserver
test-unit: ## Run the unit tests, under the race detector unless they link client-go
	$(GO) test -race $(filter-out $(DRA_PACKAGES),$(shell $(GO) list ./...))
	CGO_ENABLED=0 $(GO) test -trimpath -tags $(DRA_TAGS) $(DRA_PACKAGES)

api-snapshot: ## Record the API of the git revision FROM as the release that the unit tests compare with
	$(extract-from)
	$(GO) run ./integration/api $(TOOLS)/earlier >$(TOOLS)/earlier/api.txt
	mv $(TOOLS)/earlier/api.txt integration/api/testdata/release.txt

test-integration: build $(BED_TOOLS) ## Run the integration tests; RUN=regexp picks some
	$(BED_TEST) -tags integration -run '$(RUN)' -args $(BED)

test-kubernetes: image $(BED_TOOLS) $(KUBERNETES:=/kubelet) ## Run the tests on a one-node cluster; installs Kubernetes with micromamba
	$(BED_TEST) -tags integration,kubernetes -run 'Cluster$(RUN)' -parallel=1 -args $(BED) -kubernetes=$(KUBERNETES) -cluster-crun=$(ENGINES_CRUN) -limit=8m

test-driver: image $(BED_TOOLS) $(KUBERNETES:=/kubelet) $(DRIVERS) $(CUDA_COMPAT) ## Run the driver scenarios on NVIDIA's own NVML and nvidia-smi, which it downloads; needs micromamba
	$(BED_TEST) -tags integration,kubernetes,driver -run 'OnNVIDIAsDriver$(RUN)' -args $(BED) -kubernetes=$(KUBERNETES) -limit=5m \
		-drivers='$(DRIVERS)' -cuda-compat='$(CUDA_COMPAT)'

test-package: build $(BED_TOOLS) ## Install, upgrade and remove the .deb in the test bed; needs dpkg
	$(MAKE) package PACKAGES=bin/packages-next VERSION=999.0.0
	$(MAKE) package
	$(BED_TEST) -tags integration,package -run Package -args $(BED) -sysroot=$(SYSROOT)

test-matrix: ## Run the lifecycle tests on containerd 1.6, 1.7 and 2.2, and on runc 1.1
	for older in $(OLDER_CONTAINERD_VERSIONS); do \
		$(MAKE) test-integration CONTAINERD_VERSION=$$older RUN='$(or $(RUN),$(MATRIX_TESTS)|Install)' || exit; \
	done
	$(MAKE) test-integration RUNC_VERSION=$(OLDER_RUNC_VERSION) RUN='$(or $(RUN),$(MATRIX_TESTS))'

test-race: PRODUCT := $(TOOLS)/race
test-race: build $(BED_TOOLS) ## Run the integration tests on a shim built with the race detector
	$(GO) build -race -tags no_grpc -o $(PRODUCT)/ ./cmd/containerd-shim-nvidia-v2
	cp bin/nvshim $(PRODUCT)/
	$(BED_TEST) -tags integration -run '$(RUN)' -args $(BED)

test-systemd: RUNC := $(TOOLS)/runc-$(FORGETFUL_RUNC_VERSION)
test-systemd: build $(CONTAINERD)/containerd $(TOOLS)/runc-$(FORGETFUL_RUNC_VERSION)/runc ## Reload a real systemd under a GPU container; needs systemd and dbus installed
	$(BED_TEST) -tags integration,systemd -run SystemdReload -args $(BED)

test-cgroup2: build $(BED_TOOLS) $(TOOLS)/guest/boot ## Run the cgroup tests on Debian's kernel with all of cgroup v2; needs qemu-system-x86 and kmod
	$(GO) test -c -tags integration -o $(TOOLS)/integration.test ./integration
	cd integration && ./vm.sh $(TOOLS)/guest $(TOOLS)/integration.test -test.v -test.parallel=1 -test.run='$(or $(RUN),$(CGROUP_TESTS))' $(BED) -limit=20m

test-upgrade: build $(BED_TOOLS) ## Replace the programs of the git revision FROM under running containers
	$(extract-from)
	$(MAKE) -C $(TOOLS)/earlier build VERSION=earlier REVISION='$(FROM)'
	$(BED_TEST) -tags integration -run OutlivesItsBinary -args $(BED) -earlier=$(TOOLS)/earlier/bin

# gputest's status 3 means that this machine has no GPU.
test-gpu: bin/gputest.tar.gz ## Pack bin/gputest.tar.gz, which checks a host's real GPUs, and run it here
	$(SUDO) $(TOOLS)/gputest/gputest || test $$? = 3

# The integration tests rehearse it.
test-integration test-driver test-race: bin/gputest
bin/gputest: FORCE
	CGO_ENABLED=0 $(GO) build -trimpath -ldflags '-s -w' -o $@ ./integration/gputest

bin/gputest.tar.gz: build bin/gputest $(CONTAINERD)/containerd $(TOOLS)/static-runc-$(RUNC_VERSION)/runc
	rm -rf $(TOOLS)/gputest && mkdir $(TOOLS)/gputest
	install -s bin/gputest $(PROGRAMS) $(CONTAINERD)/containerd $(CONTAINERD)/ctr $(TOOLS)/static-runc-$(RUNC_VERSION)/runc $(TOOLS)/gputest/
	$(TOOLS)/gputest/gputest -pack
	tar -czf $@.new -C $(TOOLS) --owner=0 --group=0 gputest
	test $$(stat -c %s $@.new) -lt $$((50 << 20))
	mv $@.new $@

FUZZ_TIME ?= 30s
fuzz: ## Run each fuzz target for FUZZ_TIME
	grep -roE --include='*_test.go' '^func Fuzz\w+' cmd gpu internal shim | while IFS=': ' read -r file _ target; do \
		$(GO) test -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZ_TIME) -fuzzminimizetime 100x ./$${file%/*} </dev/null || exit; \
	done

test-checkpoint: build $(BED_TOOLS) ## Checkpoint and restore a container; needs criu on PATH
	$(BED_TEST) -tags integration,checkpoint -run Restored -args $(BED)

conformance: RUNC := $(JUDGES)
conformance: build $(CONTAINERD)/containerd $(JUDGES)/runc $(JUDGES)/critest $(JUDGES)/client.test ## Run critest and containerd's client tests on the stock shim and on ours
	$(BED_TEST) -tags integration,conformance -run 'Conformance$(RUN)' -parallel=1 -args $(BED) -limit=30m

soak: build $(BED_TOOLS) ## Run thousands of containers and execs, and look for leaks
	$(BED_TEST) -tags integration,soak -run 'Soak$(RUN)' -parallel=1 -args $(BED) -limit=30m

bench: build $(BED_TOOLS) $(TOOLKIT)/nvidia-ctk ## Measure beside the stock shim and NVIDIA's toolkit, and draw docs/start.svg; or run with the flags in BENCH, such as -only pods
	$(GO) build -o $(TOOLS)/bench ./integration/bench
	$(SUDO) $(TOOLS)/bench $(BED) -toolkit=$(TOOLKIT) $(or $(BENCH),-chart=docs/start.svg)

# actionlint would also run whichever shellcheck and pyflakes it finds, and those are not pinned.
lint: $(GOLANGCI_LINT) $(ACTIONLINT) ## Run gofmt, go vet, golangci-lint and actionlint
	@unformatted=$$("$$($(GO) env GOROOT)/bin/gofmt" -l cmd gpu integration internal shim) && test -z "$$unformatted" || { echo "not gofmt-ed: $$unformatted"; exit 1; }
	$(GO) vet -tags integration,conformance,soak,checkpoint,systemd,kubernetes,driver,engines,node,package,release ./...
	$(GOLANGCI_LINT) run
	$(ACTIONLINT) -shellcheck= -pyflakes= .github/workflows/*.yml

VULNDB ?= https://vuln.go.dev
vuln: $(GOVULNCHECK) ## Look for known vulnerabilities in the code that the programs can reach; needs the database at VULNDB
	CGO_ENABLED=0 contrib/packaging/vuln.sh $(GOVULNCHECK) '$(VULNDB)' -tags $(SHIM_TAGS) ./cmd/containerd-shim-nvidia-v2
	CGO_ENABLED=1 contrib/packaging/vuln.sh $(GOVULNCHECK) '$(VULNDB)' -tags $(NVSHIM_TAGS) ./cmd/nvshim
	CGO_ENABLED=0 contrib/packaging/vuln.sh $(GOVULNCHECK) '$(VULNDB)' -tags $(DRA_TAGS) ./cmd/nvshim-dra

clean: ## Remove bin/ and .tools/
	rm -rf bin $(TOOLS)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# The stock shim is built as containerd's Makefile does: static, stripped, without gRPC.
$(TOOLS)/containerd-2.%/containerd:
	CGO_ENABLED=0 GOBIN=$(@D) $(GO) install -tags no_grpc -ldflags '-s -w' github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2@v2.$*
	CGO_ENABLED=0 GOBIN=$(@D) $(GO) install -tags no_btrfs $(foreach program,ctr containerd,github.com/containerd/containerd/v2/cmd/$(program)@v2.$*)

# Puts a writable copy of a module in $(@D)/src. Built from there, a module keeps
# the replace and exclude directives that `go install` refuses.
define checkout
	rm -rf $(@D)/src && mkdir -p $(@D)
	cd / && $(GO) mod download $(1)
	cp -R "$$($(GO) env GOMODCACHE)/$(1)" $(@D)/src && chmod -R u+w $(@D)/src && rm -rf $(@D)/src/vendor
endef

$(TOOLS)/containerd-1.%/containerd:
	$(call checkout,github.com/containerd/containerd@v1.$*)
	cd $(@D)/src && CGO_ENABLED=0 $(GO) build -mod=mod -tags no_btrfs -o .. ./cmd/ctr ./cmd/containerd-shim-runc-v2 ./cmd/containerd
	rm -rf $(@D)/src

$(JUDGES)/critest:
	$(call checkout,sigs.k8s.io/cri-tools@v$(CRITEST_VERSION))
	cd $(@D)/src && CGO_ENABLED=0 $(GO) test -c -o $@ ./cmd/critest
	rm -rf $(@D)/src

# The suite's image names are fixed at compile time, so they are pointed at the
# test's own registry.
$(JUDGES)/client.test:
	$(call checkout,github.com/containerd/containerd/v2@v$(CONTAINERD_VERSION))
	sed -i 's|"ghcr.io/|"localhost:5000/|' $(@D)/src/integration/images/image_list.go
	cd $(@D)/src && CGO_ENABLED=0 $(GO) build -tags no_grpc -o .. ./integration/failpoint/cmd/runc-fp
	cd $(@D)/src && CGO_ENABLED=0 $(GO) test -c -tags no_btrfs -o $@ ./integration/client
	rm -rf $(@D)/src

$(JUDGES)/runc:
	CGO_ENABLED=1 GOBIN=$(@D) $(GO) install -tags seccomp github.com/opencontainers/runc@v$(RUNC_VERSION)

$(TOOLS)/kubernetes-%/bin/kubelet:
	$(call conda-create,$(TOOLS)/kubernetes-$*,kubernetes-server=$* kubernetes-client=$* kubernetes-helm=4.2.0 etcd=3.4.16 cni-plugins=1.3.0)

$(TOOLS)/driver-%:
	integration/fetch-driver.sh $(DEBIAN_SUITE_$*) $* $@

$(TOOLS)/cuda-compat-%/cuda-compat:
	$(call conda-create,$(@D),--no-deps cuda-compat-impl=$*)

$(TOOLS)/guest/boot:
	rm -rf $(@D) $(@D).new && mkdir -p $(@D).new
	cd $(@D).new && apt-get download busybox-static $$(apt-cache depends linux-image-amd64 | awk '$$1 == "Depends:" { print $$2 }')
	cd $(@D).new && for package in *.deb; do dpkg --extract $$package . && rm $$package || exit; done
	cd $(@D).new && { test -e lib || ln -s usr/lib lib; } && /sbin/depmod --basedir . $$(ls lib/modules)
	mv $(@D).new $(@D)

$(TOOLS)/static-runc-%/runc:
	CGO_ENABLED=1 GOBIN=$(@D) $(GO) install -tags netgo,osusergo -ldflags '-linkmode external -extldflags -static' github.com/opencontainers/runc@v$*

$(TOOLS)/runc-%/runc:
	CGO_ENABLED=1 GOBIN=$(@D) $(GO) install -tags "$$(pkg-config --exists libseccomp 2>/dev/null && echo seccomp)" github.com/opencontainers/runc@v$*

$(call sysroot-for,amd64) $(call sysroot-for,arm64): PREFIX_FOLDER = $(abspath $@/../..)
$(call sysroot-for,amd64) $(call sysroot-for,arm64):
	$(call conda-create,$(PREFIX_FOLDER),$(SYSROOT_PACKAGE_$(notdir $(PREFIX_FOLDER))))

$(TOOLKIT)/nvidia-ctk:
	CGO_ENABLED=1 GOBIN=$(@D) $(GO) install -ldflags '-s -w -extldflags=-Wl,-z,lazy' \
		$(foreach program,container-runtime cdi-hook ctk,github.com/NVIDIA/nvidia-container-toolkit/cmd/nvidia-$(program)@v$(TOOLKIT_VERSION))

$(NFPM):
	GOBIN=$(@D) $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@v$(NFPM_VERSION)

$(GOLANGCI_LINT):
	GOBIN=$(@D) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)

$(ACTIONLINT):
	GOBIN=$(@D) $(GO) install github.com/rhysd/actionlint/cmd/actionlint@v$(ACTIONLINT_VERSION)

$(GOVULNCHECK):
	GOBIN=$(@D) $(GO) install golang.org/x/vuln/cmd/govulncheck@v$(GOVULNCHECK_VERSION)

include integration/make/*.mk
