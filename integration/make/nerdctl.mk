NERDCTL_VERSION := 2.4.2
ROOTLESSKIT_VERSION := 2.3.6
NERDCTL := $(TOOLS)/nerdctl-$(NERDCTL_VERSION)
ROOTLESSKIT := $(TOOLS)/rootlesskit-$(ROOTLESSKIT_VERSION)

ENGINE_TOOLS += $(NERDCTL)/nerdctl $(ROOTLESSKIT)/rootlesskit
ENGINE_FLAGS += -nerdctl=$(NERDCTL) -rootlesskit=$(ROOTLESSKIT)

$(TOOLS)/nerdctl-%/nerdctl:
	$(call checkout,github.com/containerd/nerdctl/v2@v$*)
	cd $(@D)/src && CGO_ENABLED=0 $(GO) build -mod=mod -tags no_ipfs -ldflags '-s -w' -o $@ ./cmd/nerdctl
	rm -rf $(@D)/src

$(TOOLS)/rootlesskit-%/rootlesskit:
	CGO_ENABLED=0 GOBIN=$(@D) $(GO) install -ldflags '-s -w' github.com/rootless-containers/rootlesskit/v2/cmd/rootlesskit@v$*
