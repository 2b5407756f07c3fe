// Our own stand-in for libnvidia-ml. It describes the simulated GPUs and computes nothing.
// It serves where NVIDIA's is not at hand, and for calls that are newer than the drivers
// that the tests download. The test bed defines VERSION and CUDA_VERSION.
//
// The scenarios that run on both keep it from being kinder than NVIDIA's.
#pragma once
#include "../machine.h"

enum {
	SUCCESS = 0,
	UNINITIALIZED = 1,
	INVALID_ARGUMENT = 2,
	NOT_SUPPORTED = 3,
	NOT_FOUND = 6,
	DRIVER_NOT_LOADED = 9,
	TIMEOUT = 10,
	GPU_IS_LOST = 15,
	VERSION_MISMATCH = 18,
};

// A device is what a handle points to: a GPU, or one of its MIG devices.
struct device {
	const struct gpu *gpu;
	bool is_slice;
	struct slice slice;
};

// device_of returns the handle of a whole GPU.
struct device *device_of(const struct gpu *gpu);

// open_device is open(2) for a node of the driver.
int open_device(const char *path);

// Every call about a device begins with this. A state file of the call's own name holds
// the status to return.
#define CHECK(device)                                 \
	do {                                          \
		if (suffers((device)->gpu, "lost"))   \
			return GPU_IS_LOST;           \
		if (setting(__func__) > 0)            \
			return setting(__func__);     \
	} while (0)
