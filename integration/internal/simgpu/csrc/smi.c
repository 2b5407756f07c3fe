// A stand-in for nvidia-smi. Like the real one it loads NVML by name, and it
// prints what the real one does for -L.
#include <dlfcn.h>
#include <stdio.h>

typedef int get_text(void *, char *, unsigned);

int main(void)
{
	void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
	if (!nvml) {
		printf("nvidia-smi " VERSION ": %s\n", dlerror());
		return 12;
	}
	int (*init)(void) = dlsym(nvml, "nvmlInit_v2");
	const char *(*describe)(int) = dlsym(nvml, "nvmlErrorString");
	int (*get_version)(char *, unsigned) = dlsym(nvml, "nvmlSystemGetDriverVersion");
	int (*get_count)(unsigned *) = dlsym(nvml, "nvmlDeviceGetCount_v2");
	int (*get_handle)(unsigned, void **) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
	get_text *get_name = dlsym(nvml, "nvmlDeviceGetName");
	get_text *get_uuid = dlsym(nvml, "nvmlDeviceGetUUID");

	int status = init();
	if (status) {
		printf("Failed to initialize NVML: %s\n", describe(status));
		return status;
	}
	char version[80], name[96], uuid[96];
	unsigned count;
	get_version(version, sizeof version);
	get_count(&count);
	printf("Simulated nvidia-smi " VERSION ", driver %s\n", version);
	for (unsigned i = 0; i < count; i++) {
		void *gpu;
		if (!get_handle(i, &gpu) && !get_name(gpu, name, sizeof name) && !get_uuid(gpu, uuid, sizeof uuid))
			printf("GPU %u: %s (UUID: %s)\n", i, name, uuid);
	}
	return 0;
}
