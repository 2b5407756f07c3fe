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
