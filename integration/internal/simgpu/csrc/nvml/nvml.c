// The library's initialisation, and the calls about whole GPUs.
#include "nvml.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { BRAND_TESLA = 2, RECOVERY_FIELD = 230, RECOVERY_RESET = 1 };

static struct device devices[MAX_GPUS];
// listed holds the GPUs that could be opened, in the order of NVML's indices.
static struct device *listed[MAX_GPUS];
static unsigned listed_count;
static int descriptors[MAX_GPUS], control_descriptor, initialised;

struct device *device_of(const struct gpu *gpu)
{
	devices[gpu->index].gpu = gpu;
	return &devices[gpu->index];
}

// The first attempt goes through the C library's open, as in NVIDIA's NVML.
int open_device(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	return fd >= 0 || errno != ENXIO ? fd : open_node(path, O_RDONLY | O_CLOEXEC, 0, NULL);
}

static bool may_create_nodes(void)
{
	int modify = 1;
	FILE *params = fopen("/proc/driver/nvidia/params", "re");
	if (params) {
		if (fscanf(params, "ModifyDeviceFiles: %d", &modify) != 1)
			modify = 1;
		fclose(params);
	}
	return modify == 1;
}

// On the host, NVIDIA's NVML creates a missing device node unless the module's parameters forbid
// that, so this function does too.
static int open_minor(unsigned minor)
{
	char node[32];
	snprintf(node, sizeof node, minor == CONTROL_MINOR ? "/dev/nvidiactl" : "/dev/nvidia%u", minor);
	if (!in_gpu_container() && access(node, F_OK) < 0 && may_create_nodes() && mknod(node, S_IFCHR, makedev(GPU_MAJOR, minor)) == 0)
		chmod(node, 0666);
	return open_device(node);
}

// Every GPU is opened here and stays open. A GPU that cannot be opened or is being drained
// is left out, and the index of each later GPU drops by one.
int nvmlInit_v2(void)
{
	begin_init();
	if (!*module_version())
		return DRIVER_NOT_LOADED;
	if (strcmp(module_version(), VERSION))
		return VERSION_MISMATCH;
	if (!initialised) {
		if ((control_descriptor = open_minor(CONTROL_MINOR)) < 0)
			return DRIVER_NOT_LOADED;
		for (int i = 0; i < gpu_count(); i++) {
			shut_down_if_idle(gpu_at(i));
			if (!suffers(gpu_at(i), "drained") && (descriptors[listed_count] = open_minor(gpu_at(i)->minor)) >= 0)
				listed[listed_count++] = device_of(gpu_at(i));
		}
	}
	initialised++;
	return SUCCESS;
}

int nvmlShutdown(void)
{
	if (!initialised)
		return UNINITIALIZED;
	if (--initialised == 0) {
		close(control_descriptor);
		while (listed_count)
			close(descriptors[--listed_count]);
	}
	return SUCCESS;
}

const char *nvmlErrorString(int status)
{
	switch (status) {
	case INVALID_ARGUMENT:
		return "Invalid Argument";
	case NOT_SUPPORTED:
		return "Not Supported";
	case NOT_FOUND:
		return "Not Found";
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
	return setting(__func__) > 0 ? setting(__func__) : SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
	*count = listed_count;
	return initialised ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const struct device **handle)
{
	if (index >= listed_count)
		return INVALID_ARGUMENT;
	CHECK(listed[index]);
	*handle = listed[index];
	return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, const struct device **handle)
{
	for (unsigned i = 0; i < listed_count; i++)
		if (!strcmp(listed[i]->gpu->uuid, uuid))
			return nvmlDeviceGetHandleByIndex_v2(i, handle);
	return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, const struct device **handle)
{
	unsigned domain, bus, slot;
	if (sscanf(address, "%x:%x:%x", &domain, &bus, &slot) != 3)
		return INVALID_ARGUMENT;
	for (unsigned i = 0; i < listed_count; i++)
		if (listed[i]->gpu == gpu_at_address(domain, bus, slot))
			return nvmlDeviceGetHandleByIndex_v2(i, handle);
	return NOT_FOUND;
}

int nvmlDeviceGetUUID(const struct device *device, char *uuid, unsigned size)
{
	CHECK(device);
	snprintf(uuid, size, "%s", device->is_slice ? device->slice.uuid : device->gpu->uuid);
	return SUCCESS;
}

// NVIDIA's toolkit calls this function in the benchmark.
int nvmlDeviceGetIndex(const struct device *device, unsigned *index)
{
	for (*index = 0; *index < listed_count; ++*index)
		if (listed[*index] == device)
			return SUCCESS;
	return INVALID_ARGUMENT;
}

int nvmlDeviceGetMinorNumber(const struct device *device, unsigned *minor)
{
	CHECK(device);
	*minor = device->gpu->minor;
	return SUCCESS;
}

// A MIG device's name does not tell the variants of a profile apart.
int nvmlDeviceGetName(const struct device *device, char *name, unsigned size)
{
	CHECK(device);
	if (device->is_slice)
		snprintf(name, size, "%s MIG %ug.%ugb", device->gpu->name, device->slice.size, 2 * device->slice.size);
	else
		snprintf(name, size, "%s", device->gpu->name);
	return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(const struct device *device, unsigned long long total_free_used[3])
{
	CHECK(device);
	total_free_used[0] = (unsigned long long)device->gpu->memory_mib << 20;
	total_free_used[2] = 1ULL << 30;
	total_free_used[1] = total_free_used[0] - total_free_used[2];
	return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(const struct device *device, unsigned compute_memory[2])
{
	CHECK(device);
	compute_memory[0] = 10 + device->gpu->index;
	compute_memory[1] = 0;
	return SUCCESS;
}

struct pci_info {
	char legacy_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char id[32];
};

static void fill_pci(const struct gpu *gpu, struct pci_info *pci)
{
	*pci = (struct pci_info){.domain = gpu->domain, .bus = gpu->bus, .device = gpu->slot};
	snprintf(pci->id, sizeof pci->id, "%08X:%02X:%02X.0", gpu->domain, gpu->bus, gpu->slot);
}

int nvmlDeviceGetPciInfo_v3(const struct device *device, struct pci_info *pci)
{
	CHECK(device);
	fill_pci(device->gpu, pci);
	return SUCCESS;
}

int nvmlDeviceGetBrand(const struct device *device, int *brand)
{
	CHECK(device);
	*brand = setting("brand") < 0 ? BRAND_TESLA : setting("brand");
	return SUCCESS;
}

int nvmlDeviceGetPersistenceMode(const struct device *device, int *enabled)
{
	CHECK(device);
	*enabled = !suffers(device->gpu, "not_persistent");
	return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(const struct device *device, int *major, int *minor)
{
	CHECK(device);
	*major = device->gpu->arch_major;
	*minor = device->gpu->arch_minor;
	return SUCCESS;
}

int nvmlDeviceGetNvLinkState(const struct device *device, unsigned link, int *active)
{
	CHECK(device);
	*active = 1;
	return link < NVLINKS && nvlink_peer(device->gpu) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(const struct device *device, unsigned link, struct pci_info *pci)
{
	CHECK(device);
	if (link >= NVLINKS || !nvlink_peer(device->gpu))
		return NOT_SUPPORTED;
	fill_pci(nvlink_peer(device->gpu), pci);
	return SUCCESS;
}

// Each pair of neighbouring GPUs shares a PCIe switch, and each group of four shares a NUMA
// node.
int nvmlDeviceGetTopologyCommonAncestor(const struct device *a, const struct device *b, int *level)
{
	CHECK(a);
	int i = a->gpu->index, j = b->gpu->index;
	*level = i / 2 == j / 2 ? 10 : i / 4 == j / 4 ? 40 : 50;
	return SUCCESS;
}

struct fabric_info {
	char cluster[16];
	int status;
	unsigned clique;
	unsigned char state;
};

int nvmlDeviceGetGpuFabricInfo(const struct device *device, struct fabric_info *info)
{
	CHECK(device);
	*info = (struct fabric_info){.state = setting("fabric_state") < 0 ? 0 : setting("fabric_state")};
	return SUCCESS;
}

struct field {
	unsigned id, scope;
	long long timestamp, latency;
	int type, status;
	unsigned long long value;
};

int nvmlDeviceGetFieldValues(const struct device *device, int count, struct field *fields)
{
	CHECK(device);
	int action = suffers(device->gpu, "needs_reset") ? RECOVERY_RESET : setting("recovery_action");
	for (int i = 0; i < count; i++) {
		fields[i].status = fields[i].id == RECOVERY_FIELD ? SUCCESS : NOT_SUPPORTED;
		fields[i].type = 1;
		fields[i].value = action < 0 ? 0 : action;
	}
	return SUCCESS;
}
