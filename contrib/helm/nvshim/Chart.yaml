apiVersion: v2
name: nvshim
description: Installs the runtime io.containerd.nvidia.v2 and its device plugin or DRA driver on every node that has an NVIDIA GPU
type: application
version: 0.1.0
appVersion: local
