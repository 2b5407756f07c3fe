version: "2"

run:
  tests: true
  build-tags: [integration, conformance, soak, checkpoint, systemd, kubernetes, driver, docker, package]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gochecknoinits
    - gocritic
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      exclude-functions:
        - (*os.File).Close
        - golang.org/x/sys/unix.Close
    depguard:
      rules:
        shim:
          files: ["${base-path}/shim/**"]
          deny:
            - { pkg: nvshim/gpu, desc: the shim knows nothing of GPUs }
            - { pkg: github.com/NVIDIA, desc: the shim knows nothing of GPUs }
            - { pkg: nvshim/cmd, desc: commands wire packages and not the reverse }
        gpu:
          files: ["${base-path}/gpu/**"]
          deny:
            - { pkg: nvshim/shim, desc: gpu knows nothing of the task service }
            - { pkg: github.com/containerd/ttrpc, desc: gpu knows nothing of the task service }
            - { pkg: github.com/containerd/containerd, desc: gpu knows nothing of containerd }
            - { pkg: nvshim/cmd, desc: commands wire packages and not the reverse }
        # A step of the pipeline may import the steps before it, and none after it.
        values:
          files: ["${base-path}/gpu/internal/{device,ocispec}/**"]
          deny:
            - &request { pkg: nvshim/gpu/internal/request, desc: that is a later step of the pipeline }
            - &policy { pkg: nvshim/gpu/internal/policy, desc: that is a later step of the pipeline }
            - &grant { pkg: nvshim/gpu/internal/grant, desc: that is a later step of the pipeline }
            - &edits { pkg: nvshim/gpu/internal/edits, desc: that is a later step of the pipeline }
            - &render { pkg: nvshim/gpu/internal/render, desc: that is a later step of the pipeline }
            - &pipeline { pkg: nvshim/gpu/internal/pipeline, desc: the pipeline calls the steps and not the reverse }
            - &host { pkg: nvshim/gpu/internal/host, desc: this step does not depend on the host }
            - &inventory { pkg: nvshim/gpu/internal/inventory, desc: this step does not depend on the host }
        request:
          files: ["${base-path}/gpu/internal/{request,policy}/**"]
          deny: [*policy, *grant, *edits, *render, *pipeline, *host, *inventory]
        readers:
          files: ["${base-path}/gpu/internal/{host,inventory,hook}/**"]
          deny: [*policy, *grant, *edits, *render, *pipeline]
        grant:
          files: ["${base-path}/gpu/internal/grant/**"]
          deny: [*edits, *render, *pipeline, *host]
        edits:
          files: ["${base-path}/gpu/internal/edits/**"]
          deny: [*render, *pipeline]
        render:
          files: ["${base-path}/gpu/internal/render/**"]
          deny: [*pipeline]
        no-io:
          files: ["${base-path}/gpu/internal/{device,ocispec,request,policy,grant,edits,render,topology,hook/hookargs}/**", "!$test"]
          deny:
            - { pkg: os, desc: a step takes values and returns values }
            - { pkg: net, desc: a step takes values and returns values }
            - { pkg: syscall, desc: a step takes values and returns values }
            - { pkg: golang.org/x/sys, desc: a step takes values and returns values }
            - { pkg: nvshim/gpu/internal/hook$, desc: only hookargs is free of I/O }
        shared:
          files: ["${base-path}/internal/**"]
          deny:
            - { pkg: nvshim/gpu, desc: the shim imports these packages too }
            - { pkg: nvshim/shim, desc: gpu imports these packages too }
            - { pkg: nvshim/cmd, desc: commands wire packages and not the reverse }
        cgo:
          files: ["$all", "!${base-path}/gpu/internal/host/nvml/**"]
          deny:
            - { pkg: github.com/NVIDIA, desc: only gpu/internal/host/nvml may need cgo }
        product:
          files: ["$all", "!${base-path}/integration/**"]
          deny:
            - { pkg: nvshim/integration, desc: the product has no test mode }
        black-box:
          files: ["${base-path}/integration/**"]
          deny:
            - { pkg: nvshim/gpu, desc: integration tests drive the built programs }
            - { pkg: nvshim/shim, desc: integration tests drive the built programs }
  exclusions:
    rules:
      # Deferred clean-up has nobody to report to.
      - linters: [errcheck]
        source: '^\s*defer '

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
