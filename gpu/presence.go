package gpu

import "nvshim/gpu/internal/host/kernel"

// IsPresent reports whether the host has an NVIDIA GPU, with or without a driver. It does not touch the GPU.
func IsPresent() bool {
	return kernel.Host.HasGPU()
}

// IsDriverLoaded reports whether the driver's kernel module is loaded. It does not touch the GPUs.
func IsDriverLoaded() bool {
	return kernel.Host.ModuleLoad() != 0
}
