# Describes the .deb and the .rpm for nfpm. pack.sh sets the variables used here.
name: containerd-shim-nvidia
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: admin
maintainer: The containerd-shim-nvidia-v2 project
description: |
  containerd runtime for NVIDIA GPU containers
  Run "nvshim install" to register it with containerd.
contents:
  - {src: "${STAGING}/usr/bin/nvshim", dst: /usr/bin/nvshim, expand: true}
  - {src: "${STAGING}/usr/bin/nvshim-dra", dst: /usr/bin/nvshim-dra, expand: true}
  - {src: "${STAGING}/usr/bin/containerd-shim-nvidia-v2", dst: /usr/bin/containerd-shim-nvidia-v2, expand: true}
  - {src: containerd-shim-nvidia-v2, dst: /usr/bin/nvshim-runc, type: symlink, file_info: {mode: 0777}}
  - {src: containerd-shim-nvidia-v2, dst: /usr/bin/nvshim-runc-docker, type: symlink, file_info: {mode: 0777}}
  - {src: "${STAGING}/usr/lib/systemd/system/", dst: /usr/lib/systemd/system/, expand: true}
  - {src: "${STAGING}/usr/share/doc/containerd-shim-nvidia", dst: /usr/share/doc/containerd-shim-nvidia, type: tree, expand: true}
  - {src: "${STAGING}/usr/share/bash-completion/completions/", dst: /usr/share/bash-completion/completions/, expand: true}
  - {src: "${STAGING}/usr/share/zsh/site-functions/", dst: /usr/share/zsh/site-functions/, expand: true}
  - {src: "${STAGING}/usr/share/fish/vendor_completions.d/", dst: /usr/share/fish/vendor_completions.d/, expand: true}
scripts:
  postinstall: contrib/packaging/postinstall.sh
  preremove: contrib/packaging/preremove.sh
rpm:
  buildhost: localhost # The default is the name of the machine, which would make builds differ.
overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})"]
  rpm:
    depends: ["glibc >= ${GLIBC}"]
