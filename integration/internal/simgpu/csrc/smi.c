// A simulated nvidia-smi. Like the real one, it loads NVML by name. With "-r -i INDEX" it
// resets a GPU, and with --query-gpu it prints the table that gputest reads. It also takes:
//
//   -i INDEX -pm 0|1                          turns persistence mode off or on, for one GPU at a time
//   memory-limits --get -n CGROUP -i INDEX    prints a cgroup's limits
//   memory-limits --set -n CGROUP --soft-limit MIB --hard-limit MIB -i INDEX
//   allocate MIB [hold]                       allocates on the first GPU that it can open
//
// The real program has no "allocate". With any other arguments, this one prints what the real
// nvidia-smi prints for -L.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

static void print_mebibytes(const char *label, unsigned long long bytes)
{
	if (bytes == -1ULL)
		printf("%s: max\n", label);
	else
		printf("%s: %llu MiB\n", label, bytes >> 20);
}

struct limits {
	const char *cgroup;
	unsigned long long soft, hard, used;
};

static int set_limits(void *nvml, void *gpu, const char *cgroup, const char *soft, const char *hard)
{
	struct limits limits = {cgroup, strtoull(soft, NULL, 10) << 20, strtoull(hard, NULL, 10) << 20};
	return ((int (*)(void *, void *))dlsym(nvml, "nvmlDeviceSetMemoryLimits_v1"))(gpu, &limits);
}

static int print_limits(void *nvml, void *gpu, const char *cgroup)
{
	struct limits limits = {.cgroup = cgroup};
	int status = ((int (*)(void *, void *))dlsym(nvml, "nvmlDeviceGetMemoryLimits_v1"))(gpu, &limits);
	if (status) {
		printf("Failed to get the memory limits: %s\n", ((const char *(*)(int))dlsym(nvml, "nvmlErrorString"))(status));
		return status;
	}
	print_mebibytes("soft limit", limits.soft);
	print_mebibytes("hard limit", limits.hard);
	print_mebibytes("current used", limits.used);
	return 0;
}

// allocate keeps the memory until the process is killed, if hold is set.
static int allocate(void *nvml, void *gpu, const char *mebibytes, bool hold)
{
	int status = ((int (*)(void *, unsigned long long))dlsym(nvml, "simgpuAllocate"))(gpu, strtoull(mebibytes, NULL, 10) << 20);
	printf("%s MiB: %s\n", mebibytes, status ? "out of memory" : "allocated");
	fflush(stdout);
	return status ? 1 : hold ? pause() : 0;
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
	if (argc == 5 && !strcmp(argv[1], "-i") && !strcmp(argv[3], "-pm") && gpu_at(atoi(argv[2]))) {
		set_fault(gpu_at(atoi(argv[2])), "not_persistent", !atoi(argv[4]));
		return 0;
	}
	void *chosen;
	if (argc == 7 && !strcmp(argv[1], "memory-limits"))
		return get_handle(atoi(argv[6]), &chosen) ?: print_limits(nvml, chosen, argv[4]);
	if (argc == 11 && !strcmp(argv[1], "memory-limits"))
		return get_handle(atoi(argv[10]), &chosen) ?: set_limits(nvml, chosen, argv[4], argv[6], argv[8]);
	if (argc > 2 && !strcmp(argv[1], "allocate"))
		return get_handle(0, &chosen) ?: allocate(nvml, chosen, argv[2], argc > 3);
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
