// Pack puts this text in front of each program that calls CUDA. It loads the driver API through
// dlopen, so the programs can be built without the CUDA toolkit.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

typedef unsigned long long address;

static void *cuda;

static void *find(const char *name)
{
	void *function = cuda ? dlsym(cuda, name) : NULL;
	if (!function) {
		printf("%s\n", dlerror());
		exit(1);
	}
	return function;
}

// CALL calls the driver's function of the given name and parameter types.
#define CALL(name, parameters, ...)                                          \
	do {                                                                 \
		int status = ((int (*) parameters)find(#name))(__VA_ARGS__); \
		if (status) {                                                \
			printf(#name " failed with CUDA error %d\n", status); \
			exit(1);                                             \
		}                                                            \
	} while (0)

// use_first_gpu gives the calling thread a context on the first GPU.
static void use_first_gpu(void)
{
	int device;
	void *context;
	cuda = dlopen("libcuda.so.1", RTLD_NOW);
	CALL(cuInit, (unsigned), 0);
	CALL(cuDeviceGet, (int *, int), &device, 0);
	CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
	CALL(cuCtxSetCurrent, (void *), context);
}
