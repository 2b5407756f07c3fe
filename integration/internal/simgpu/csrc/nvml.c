// A stand-in for libnvidia-ml that describes GPUs and computes nothing. The
// test bed defines VERSION, CUDA_VERSION, CONTROL and GPUS, and steers it through
// the files in CONTROL, which containers do not see.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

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

enum { MAX_MIG = 7, NVLINKS = 2, BRAND_TESLA = 2, XID_EVENT = 8, RECOVERY_FIELD = 230 };

// A device is a GPU, or a MIG device if it has a parent.
struct device {
	char uuid[48];
	unsigned minor, bus;
	const struct device *parent;
	unsigned gpu_instance, compute_instance, slices;
	char profile[24];
};

struct pci_info {
	char legacy_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char id[32];
};

static const struct device gpus[] = {GPUS};
#define MAX_GPUS (sizeof gpus / sizeof *gpus)
static const struct device *visible[MAX_GPUS];
static struct device migs[MAX_GPUS][MAX_MIG];
static unsigned visible_count;
static int initialised;

static FILE *open_control(const char *name, int suffix, const char *mode)
{
	char path[128];
	snprintf(path, sizeof path, suffix < 0 ? CONTROL "/%s" : CONTROL "/%s%d", name, suffix);
	return fopen(path, mode);
}

// control returns the number in a control file, or -1 if there is none.
static int control(const char *name)
{
	int value = -1;
	FILE *file = open_control(name, -1, "r");
	if (file) {
		if (fscanf(file, "%d", &value) != 1)
			value = -1;
		fclose(file);
	}
	return value;
}

static int index_of(const struct device *device)
{
	return (device->parent ? device->parent : device) - gpus;
}

// Every call about a device begins with this. A control file of the call's own
// name holds the status to return.
#define CHECK(device)                                     \
	do {                                              \
		if (control("lost") == index_of(device))  \
			return GPU_IS_LOST;               \
		if (control(__func__) > 0)                \
			return control(__func__);         \
	} while (0)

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
		FILE *log = open_control("inits", -1, "a");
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
	int installed = on_host ? control("count") : (int)MAX_GPUS;
	for (int i = 0; i < installed; i++) {
		char node[32];
		snprintf(node, sizeof node, "/dev/nvidia%u", gpus[i].minor);
		if (may_open(node) || (on_host && control("lost") == i))
			visible[visible_count++] = &gpus[i];
	}
	initialised++;
	return SUCCESS;
}

int nvmlShutdown(void)
{
	initialised -= initialised > 0;
	return SUCCESS;
}

const char *nvmlErrorString(int status)
{
	switch (status) {
	case NOT_SUPPORTED:
		return "Not Supported";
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
	return control(__func__) > 0 ? control(__func__) : SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
	*count = visible_count;
	return initialised ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const struct device **gpu)
{
	if (index >= visible_count)
		return INVALID_ARGUMENT;
	CHECK(visible[index]);
	*gpu = visible[index];
	return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, const struct device **gpu)
{
	for (unsigned i = 0; i < visible_count; i++)
		if (!strcmp(visible[i]->uuid, uuid))
			return nvmlDeviceGetHandleByIndex_v2(i, gpu);
	return NOT_FOUND;
}

int nvmlDeviceGetUUID(const struct device *device, char *uuid, unsigned size)
{
	CHECK(device);
	snprintf(uuid, size, "%s", device->uuid);
	return SUCCESS;
}

// The next two are for NVIDIA's toolkit, in the benchmark.
int nvmlDeviceGetIndex(const struct device *gpu, unsigned *index)
{
	*index = index_of(gpu);
	return SUCCESS;
}

int nvmlDeviceIsMigDeviceHandle(const struct device *device, unsigned *is_mig)
{
	*is_mig = device->parent != NULL;
	return SUCCESS;
}

int nvmlDeviceGetMinorNumber(const struct device *gpu, unsigned *minor)
{
	CHECK(gpu);
	*minor = gpu->minor;
	return SUCCESS;
}

int nvmlDeviceGetName(const struct device *device, char *name, unsigned size)
{
	CHECK(device);
	snprintf(name, size, "Simulated GPU%s%s", device->parent ? " MIG " : "", device->profile);
	return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(const struct device *gpu, unsigned long long total_free_used[3])
{
	CHECK(gpu);
	total_free_used[0] = 16ULL << 30;
	total_free_used[1] = 15ULL << 30;
	total_free_used[2] = 1ULL << 30;
	return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(const struct device *gpu, unsigned compute_memory[2])
{
	CHECK(gpu);
	compute_memory[0] = 10 + index_of(gpu);
	compute_memory[1] = 0;
	return SUCCESS;
}

static void fill_pci(const struct device *gpu, struct pci_info *pci)
{
	*pci = (struct pci_info){.bus = gpu->bus};
	snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", gpu->bus);
}

int nvmlDeviceGetPciInfo_v3(const struct device *gpu, struct pci_info *pci)
{
	CHECK(gpu);
	fill_pci(gpu, pci);
	return SUCCESS;
}

int nvmlDeviceGetBrand(const struct device *gpu, int *brand)
{
	CHECK(gpu);
	*brand = control("brand") < 0 ? BRAND_TESLA : control("brand");
	return SUCCESS;
}

int nvmlDeviceGetPersistenceMode(const struct device *gpu, int *enabled)
{
	CHECK(gpu);
	*enabled = control("not_persistent") != index_of(gpu);
	return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(const struct device *gpu, int *major, int *minor)
{
	CHECK(gpu);
	*major = 8;
	*minor = 0;
	return SUCCESS;
}

// MIG is on if the GPU has a control file, which has a line for each device.
int nvmlDeviceGetMigMode(const struct device *gpu, unsigned *current, unsigned *pending)
{
	CHECK(gpu);
	FILE *file = open_control("mig", index_of(gpu), "r");
	*current = *pending = file != NULL;
	if (file)
		fclose(file);
	return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(const struct device *gpu, unsigned *count)
{
	CHECK(gpu);
	*count = MAX_MIG;
	return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(const struct device *gpu, unsigned index, const struct device **handle)
{
	CHECK(gpu);
	FILE *file = open_control("mig", index_of(gpu), "r");
	if (!file || index >= MAX_MIG)
		return INVALID_ARGUMENT;
	struct device *mig = &migs[index_of(gpu)][index];
	unsigned found = 0;
	while (found <= index && fscanf(file, "%47s %u %u %u %23s", mig->uuid, &mig->gpu_instance, &mig->compute_instance, &mig->slices, mig->profile) == 5)
		found++;
	fclose(file);
	mig->parent = gpu;
	*handle = mig;
	return found > index ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(const struct device *mig, unsigned *id)
{
	CHECK(mig);
	*id = mig->gpu_instance;
	return SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(const struct device *mig, unsigned *id)
{
	CHECK(mig);
	*id = mig->compute_instance;
	return SUCCESS;
}

struct attributes {
	unsigned multiprocessors, engines[5], gpu_slices, compute_slices;
	unsigned long long mebibytes;
};

int nvmlDeviceGetAttributes_v2(const struct device *mig, struct attributes *attributes)
{
	CHECK(mig);
	*attributes = (struct attributes){14 * mig->slices, {mig->slices}, mig->slices, mig->slices, 2048 * mig->slices};
	return SUCCESS;
}

// NVLinks join the GPUs 0 and 2, 1 and 3, 4 and 5, 6 and 7, and so on.
int nvmlDeviceGetNvLinkState(const struct device *gpu, unsigned link, int *active)
{
	CHECK(gpu);
	*active = 1;
	return link < NVLINKS ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(const struct device *gpu, unsigned link, struct pci_info *pci)
{
	CHECK(gpu);
	int index = index_of(gpu);
	fill_pci(&gpus[index ^ (index < 4 ? 2 : 1)], pci);
	return SUCCESS;
}

// Neighbours share a PCIe switch, and each four a NUMA node.
int nvmlDeviceGetTopologyCommonAncestor(const struct device *a, const struct device *b, int *level)
{
	CHECK(a);
	int i = index_of(a), j = index_of(b);
	*level = i / 2 == j / 2 ? 10 : i / 4 == j / 4 ? 40 : 50;
	return SUCCESS;
}

struct memory_limits {
	const char *cgroup;
	unsigned long long soft, hard;
};

// It limits nothing, and logs what it was asked.
int nvmlDeviceSetMemoryLimits_v1(const struct device *gpu, const struct memory_limits *limits)
{
	CHECK(gpu);
	FILE *log = open_control("limits", -1, "a");
	if (!log || access(limits->cgroup, F_OK) < 0)
		return INVALID_ARGUMENT;
	fprintf(log, "%s %s %llu %llu\n", gpu->uuid, limits->cgroup, limits->soft, limits->hard);
	fclose(log);
	return SUCCESS;
}

struct field {
	unsigned id, scope;
	long long timestamp, latency;
	int type, status;
	unsigned long long value;
};

int nvmlDeviceGetFieldValues(const struct device *gpu, int count, struct field *fields)
{
	CHECK(gpu);
	for (int i = 0; i < count; i++) {
		fields[i].status = fields[i].id == RECOVERY_FIELD ? SUCCESS : NOT_SUPPORTED;
		fields[i].type = 1;
		fields[i].value = control("needs_reset") == index_of(gpu);
	}
	return SUCCESS;
}

// There is one event set. It yields the lines added to a control file since it was made.
static struct event_set {
	long offset;
	unsigned long long registered;
} events;

struct event {
	const struct device *gpu;
	unsigned long long type, data;
	unsigned gpu_instance, compute_instance;
};

int nvmlEventSetCreate(struct event_set **set)
{
	struct stat status;
	events = (struct event_set){.offset = stat(CONTROL "/xids", &status) ? 0 : status.st_size};
	*set = &events;
	return SUCCESS;
}

int nvmlEventSetFree(struct event_set *set)
{
	return SUCCESS;
}

int nvmlDeviceRegisterEvents(const struct device *gpu, unsigned long long types, struct event_set *set)
{
	CHECK(gpu);
	if (types & XID_EVENT)
		set->registered |= 1ULL << index_of(gpu);
	return SUCCESS;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned timeout_ms)
{
	for (unsigned waited = 0; waited <= timeout_ms; waited += 20) {
		FILE *file = open_control("xids", -1, "r");
		unsigned index, xid;
		int found = file && !fseek(file, set->offset, SEEK_SET) && fscanf(file, "%u %u\n", &index, &xid) == 2;
		if (found)
			set->offset = ftell(file);
		if (file)
			fclose(file);
		if (found && set->registered >> index & 1) {
			*event = (struct event){&gpus[index], XID_EVENT, xid, -1U, -1U};
			return SUCCESS;
		}
		usleep(20000);
	}
	return TIMEOUT;
}
