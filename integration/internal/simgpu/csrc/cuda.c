// The simulated libcuda. The simulated GPUs cannot compute, so cuInit finds no device. If a test
// asks for it, the library has just enough to allocate memory on the first GPU.
// A test loads it in an image with musl, so it is built without machine.c, which needs glibc.
#include <dlfcn.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100 };

static void *nvml, *gpu;

int cuInit(unsigned flags)
{
	if (access(ALLOCATES_IF_PRESENT, F_OK) < 0 || !(nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW)))
		return NO_DEVICE;
	int (*init)(void) = dlsym(nvml, "nvmlInit_v2");
	int (*get_handle)(unsigned, void **) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
	return init() || get_handle(0, &gpu) ? NO_DEVICE : 0;
}

int cuDeviceGet(int *device, int ordinal)
{
	*device = ordinal;
	return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
	*context = gpu;
	return 0;
}

int cuCtxSetCurrent(void *context)
{
	return 0;
}

int cuMemAlloc_v2(unsigned long long *address, size_t bytes)
{
	int (*allocate)(void *, unsigned long long) = dlsym(nvml, "simgpuAllocate");
	*address = 0;
	return allocate(gpu, bytes) ? OUT_OF_MEMORY : 0;
}
