# The tests on a cluster of several nodes, each with its own systemd.

.PHONY: test-fleet

test-fleet: image image-next $(BED_TOOLS) $(KUBERNETES:=/kubelet) ## Run the tests on a cluster of several nodes; RUN=regexp picks some; needs systemd and dbus installed
	$(BED_TEST) -tags integration,kubernetes -run '^TestFleet.*($(RUN))' -parallel=1 -args $(BED) -kubernetes=$(KUBERNETES) -limit=10m
