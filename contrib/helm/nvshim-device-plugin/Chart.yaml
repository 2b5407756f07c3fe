apiVersion: v2
name: nvshim-device-plugin
description: Offers NVIDIA GPUs to kubelet on nodes that run io.containerd.nvidia.v2
type: application
version: 0.1.0
