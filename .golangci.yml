version: "2"

run:
  tests: true
  build-tags: [integration, conformance, soak, checkpoint, systemd, kubernetes, driver, engines, node, package, release]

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
        # A step of the pipeline may import only the steps before it. From the packages that read the
        # host, grant, edits and render take only types and constants.
        steps:
          files: ["${base-path}/gpu/internal/{device,ocispec,request,policy,grant,edits,render,topology}/**", "!$test"]
          list-mode: lax
          allow:
            - nvshim/gpu/internal/device
            - nvshim/gpu/internal/edits
            - nvshim/gpu/internal/grant
            - nvshim/gpu/internal/hook/hookargs
            - nvshim/gpu/internal/host$
            - nvshim/gpu/internal/host/driver
            - nvshim/gpu/internal/host/kernel
            - nvshim/gpu/internal/inventory
            - nvshim/gpu/internal/ocispec
            - nvshim/gpu/internal/request
            - nvshim/gpu/internal/version
          deny:
            - { pkg: nvshim/gpu, desc: &pure a step takes values and returns values }
            - { pkg: os, desc: *pure }
            - { pkg: io/ioutil, desc: *pure }
            - { pkg: net, desc: *pure }
            - { pkg: syscall, desc: *pure }
            - { pkg: golang.org/x/sys, desc: *pure }
        values:
          files: ["${base-path}/gpu/internal/{device,ocispec,topology}/**"]
          deny:
            - { pkg: nvshim/gpu/internal/request, desc: &later that is a later step of the pipeline }
            - &grant { pkg: nvshim/gpu/internal/grant, desc: *later }
            - &edits { pkg: nvshim/gpu/internal/edits, desc: *later }
            - &host { pkg: nvshim/gpu/internal/host, desc: this step does not depend on the host }
            - &inventory { pkg: nvshim/gpu/internal/inventory, desc: this step does not depend on the host }
        policy:
          files: ["${base-path}/gpu/internal/{request,policy}/**"]
          deny: [*grant, *edits, *host, *inventory]
        grant:
          files: ["${base-path}/gpu/internal/grant/**"]
          deny: [*edits, *host]
        readers:
          files: ["${base-path}/gpu/internal/{host,inventory,hook}/**"]
          deny:
            - { pkg: nvshim/gpu/internal/policy, desc: *later }
            - *grant
            - *edits
            - { pkg: nvshim/gpu/internal/render, desc: *later }
            - { pkg: nvshim/gpu/internal/pipeline, desc: *later }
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
        client-go:
          files: ["$all", "!${base-path}/cmd/internal/draserver/**", "!${base-path}/cmd/nvshim-dra/**", "!${base-path}/integration/**"]
          deny:
            - { pkg: k8s.io/client-go, desc: &heavy only nvshim-dra may pay for starting Kubernetes' libraries }
            - { pkg: k8s.io/api, desc: *heavy }
            - { pkg: k8s.io/dynamic-resource-allocation, desc: *heavy }
            - { pkg: nvshim/cmd/internal/draserver, desc: *heavy }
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
