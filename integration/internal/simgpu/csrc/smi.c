// A simulated nvidia-smi. Like the real one, it loads NVML by name. With "-r -i INDEX" it
// resets a GPU, and with --query-gpu it prints the table that gputest reads. With any other
// arguments it prints what the real nvidia-smi prints for -L.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

typedef int get_text(void *, char *, unsigned);

static int reset(const struct gpu *gpu)
{
	if (!gpu || is_held(gpu)) {
		printf("The following GPUs could not be reset:\n  %s\n", gpu ? "In use by another client" : "Not Found");
		return 255;
	}
	rebind(gpu);
	printf("GPU %08X:%02X:%02X.0 was successfully reset.\n", gpu->domain, gpu->bus, gpu->slot);
	return 0;
}

// query answers --query-gpu. It always prints the same columns, whichever ones were
// requested.
static int query(void)
{
	puts("index, uuid, name, pci.bus_id, memory.total [MiB], compute_cap, persistence_mode, mig.mode.current");
	struct slice slices[MAX_SLICES];
	for (const struct gpu *gpu = gpu_at(0); gpu; gpu = gpu_at(gpu->index + 1))
		printf("%d, %s, %s, %08X:%02X:%02X.0, %u MiB, %u.%u, %s, %s\n", gpu->index, gpu->uuid, gpu->name, gpu->domain, gpu->bus, gpu->slot,
		       gpu->memory_mib, gpu->arch_major, gpu->arch_minor, suffers(gpu, "not_persistent") ? "Disabled" : "Enabled",
		       read_slices(gpu, slices) < 0 ? "Disabled" : "Enabled");
	return 0;
}

int main(int argc, char **argv)
{
	if (argc == 4 && !strcmp(argv[1], "-r") && !strcmp(argv[2], "-i"))
		return reset(gpu_at(atoi(argv[3])));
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
	int (*get_slice)(void *, unsigned, void **) = dlsym(nvml, "nvmlDeviceGetMigDeviceHandleByIndex");
	get_text *get_name = dlsym(nvml, "nvmlDeviceGetName");
	get_text *get_uuid = dlsym(nvml, "nvmlDeviceGetUUID");

	int status = init();
	if (status) {
		printf("Failed to initialize NVML: %s\n", describe(status));
		return status;
	}
	if (argc > 1 && !strncmp(argv[1], "--query-gpu=", strlen("--query-gpu=")))
		return query();
	char version[80], name[96], uuid[96];
	unsigned count;
	get_version(version, sizeof version);
	get_count(&count);
	printf("Simulated nvidia-smi " VERSION ", driver %s\n", version);
	for (unsigned i = 0; i < count; i++) {
		void *gpu, *slice;
		if (get_handle(i, &gpu) || get_name(gpu, name, sizeof name) || get_uuid(gpu, uuid, sizeof uuid))
			continue;
		printf("GPU %u: %s (UUID: %s)\n", i, name, uuid);
		for (unsigned j = 0; !get_slice(gpu, j, &slice) && !get_uuid(slice, uuid, sizeof uuid); j++)
			printf("  MIG Device %2u: (UUID: %s)\n", j, uuid);
	}
	return 0;
}
