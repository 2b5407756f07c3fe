# The tests on a Kubernetes node that QEMU emulates.

# Debian's SELinux policy has had rules for containers since this release.
NODE_SUITE := trixie
NODE_SYSTEM := $(TOOLS)/node-$(NODE_SUITE).tar
NODE_PATTERN = ^TestNode$(if $(RUN),$(or $(filter WithSELinux WithoutSELinux WithShares,$(RUN)),$(error RUN must be WithSELinux or WithoutSELinux or WithShares)),With)
NODE_TEST = $(CURDIR)/bin/node.test -test.v -test.timeout=0 -test.run='$(NODE_PATTERN)' $(BED) -kubernetes=$(KUBERNETES) \
	-cases="$(CASES)" -system=$(NODE_SYSTEM) -follow -limit=3h $(if $(KEEP),-keep)

.PHONY: test-node test-node-again

test-node: image bin/node.test $(BED_TOOLS) $(KUBERNETES:=/kubelet) $(NODE_SYSTEM) ## Run the tests on an emulated node with systemd, without and with SELinux, and with shares of GPUs; needs qemu-system-x86 and mmdebstrap
	$(MAKE) package PACKAGES=bin/packages-next VERSION=999.0.0
	$(MAKE) package
	cd integration && exec $(SUDO) $(NODE_TEST)

test-node-again: bin/node.test ## Run the test RUN on the node that KEEP=1 has left running in the process QEMU
	$(SUDO) nsenter --target $(or $(QEMU),$(error name the process of the node's QEMU, as in QEMU=1234)) --mount --net --pid --wd \
		env TESTBED_STAGE=inside $(NODE_TEST)

bin/node.test: FORCE
	$(GO) test -c -tags integration,node -o $@ ./integration

$(NODE_SYSTEM): integration/build-guest.sh integration/guest-policy.cil
	$(SUDO) env DEBIAN_MIRROR='$(DEBIAN_MIRROR)' integration/build-guest.sh $(NODE_SUITE) $@
