// A stand-in for libnvidia-ml that describes GPUs and computes nothing. The
// test bed defines VERSION, CUDA_VERSION, CONTROL and GPUS.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
	SUCCESS = 0,
	UNINITIALIZED = 1,
	INVALID_ARGUMENT = 2,
	NOT_SUPPORTED = 3,
	DRIVER_NOT_LOADED = 9,
	GPU_IS_LOST = 15,
	VERSION_MISMATCH = 18,
};

struct gpu {
	const char *uuid;
	unsigned minor, bus;
};

struct pci_info {
	char legacy_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char id[32];
};

struct memory {
	unsigned long long total, free, used;
};

static const struct gpu gpus[] = {GPUS};
static const struct gpu *visible[sizeof gpus / sizeof *gpus];
static unsigned visible_count;
static int initialised;

// control returns the number in a control file, or -1 if there is none.
static int control(const char *name)
{
	char path[128];
	int value = -1;
	snprintf(path, sizeof path, CONTROL "/%s", name);
	FILE *file = fopen(path, "r");
	if (file) {
		if (fscanf(file, "%d", &value) != 1)
			value = -1;
		fclose(file);
	}
	return value;
}

// No driver is behind the nodes, so an open that is allowed ends in ENXIO.
static int may_open(const char *path)
{
	int fd = open(path, O_RDWR);
	if (fd >= 0)
		close(fd);
	return fd >= 0 || errno == ENXIO;
}

static int check_module(void)
{
	char line[256] = "";
	FILE *file = fopen("/proc/driver/nvidia/version", "r");
	if (!file)
		return DRIVER_NOT_LOADED;
	int matches = fgets(line, sizeof line, file) && strstr(line, " " VERSION " ");
	fclose(file);
	return matches ? SUCCESS : VERSION_MISMATCH;
}

int nvmlInit_v2(void)
{
	int on_host = access(CONTROL, F_OK) == 0;
	if (on_host) {
		FILE *log = fopen(CONTROL "/inits", "a");
		if (log) {
			fputc('\n', log);
			fclose(log);
		}
		if (control("crash") > 0)
			*(volatile int *)0 = 0;
		for (int waited = 0; waited < control("delay_ms"); waited += 10)
			usleep(10000);
		int status = check_module();
		if (status != SUCCESS)
			return status;
	}
	if (!may_open("/dev/nvidiactl"))
		return DRIVER_NOT_LOADED;

	visible_count = 0;
	for (unsigned i = 0; i < sizeof gpus / sizeof *gpus; i++) {
		char node[32];
		snprintf(node, sizeof node, "/dev/nvidia%u", gpus[i].minor);
		if (may_open(node) || (on_host && control("lost") == (int)i))
			visible[visible_count++] = &gpus[i];
	}
	initialised = 1;
	return SUCCESS;
}

int nvmlShutdown(void)
{
	initialised = 0;
	return SUCCESS;
}

const char *nvmlErrorString(int status)
{
	switch (status) {
	case DRIVER_NOT_LOADED:
		return "Driver Not Loaded";
	case GPU_IS_LOST:
		return "GPU is lost";
	case VERSION_MISMATCH:
		return "Driver/library version mismatch";
	default:
		return "Unknown Error";
	}
}

int nvmlSystemGetDriverVersion(char *version, unsigned size)
{
	snprintf(version, size, VERSION);
	return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version)
{
	*version = CUDA_VERSION;
	return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
	*count = visible_count;
	return initialised ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const struct gpu **gpu)
{
	if (index >= visible_count)
		return INVALID_ARGUMENT;
	if (control("lost") == (int)index)
		return GPU_IS_LOST;
	*gpu = visible[index];
	return SUCCESS;
}

int nvmlDeviceGetUUID(const struct gpu *gpu, char *uuid, unsigned size)
{
	snprintf(uuid, size, "%s", gpu->uuid);
	return SUCCESS;
}

int nvmlDeviceGetMinorNumber(const struct gpu *gpu, unsigned *minor)
{
	*minor = gpu->minor;
	return SUCCESS;
}

int nvmlDeviceGetName(const struct gpu *gpu, char *name, unsigned size)
{
	snprintf(name, size, "Simulated GPU");
	return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(const struct gpu *gpu, struct memory *memory)
{
	*memory = (struct memory){.total = 16ULL << 30, .free = 16ULL << 30};
	return control("no_memory_info") > 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(const struct gpu *gpu, struct pci_info *pci)
{
	*pci = (struct pci_info){.bus = gpu->bus};
	snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", gpu->bus);
	return SUCCESS;
}
