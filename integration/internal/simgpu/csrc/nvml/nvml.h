// The simulated libnvidia-ml. It describes the simulated GPUs and computes nothing. The
// tests use it where NVIDIA's NVML is not available, and for calls that are newer than the
// drivers that the tests download. The test bed defines VERSION and CUDA_VERSION.
//
// The driver scenarios run on both this library and NVIDIA's, which keeps this one from
// being more lenient.
#pragma once
#include "../machine.h"

enum {
	SUCCESS = 0,
	UNINITIALIZED = 1,
	INVALID_ARGUMENT = 2,
	NOT_SUPPORTED = 3,
	NO_PERMISSION = 4,
	NOT_FOUND = 6,
	DRIVER_NOT_LOADED = 9,
	TIMEOUT = 10,
	GPU_IS_LOST = 15,
	OPERATING_SYSTEM = 17,
	VERSION_MISMATCH = 18,
	OUT_OF_MEMORY = 20,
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

// shut_down_if_idle forgets the memory limits of a GPU that nobody has open, unless it is in
// persistence mode. The driver does that at the last close. No code runs when a process is
// killed, so the simulator does it before the next open.
void shut_down_if_idle(const struct gpu *gpu);

// Every call about a device begins with this macro. If a state file is named after the
// calling function, the call returns the status in that file.
#define CHECK(device)                                 \
	do {                                          \
		if (suffers((device)->gpu, "lost"))   \
			return GPU_IS_LOST;           \
		if (setting(__func__) > 0)            \
			return setting(__func__);     \
	} while (0)
