# The container engines other than containerd, and the OCI runtime crun. The file of each engine
# adds what its tests need to ENGINE_TOOLS, and the flags that name those tools to ENGINE_FLAGS.

.PHONY: test-engines

.SECONDEXPANSION:
test-engines: build $(BED_TOOLS) $$(ENGINE_TOOLS) ## Run the tests on crun, Podman, nerdctl, Docker and CRI-O; needs micromamba
	$(BED_TEST) -tags integration,engines -run '^TestEngine.*($(RUN))' -args $(BED) $(ENGINE_FLAGS)
