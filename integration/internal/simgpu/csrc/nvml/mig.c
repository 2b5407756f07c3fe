// The calls about MIG. A slice's handle is also the handle of its GPU instance and of its
// compute instance.
#include <string.h>
#include <unistd.h>

#include "nvml.h"

static struct device slice_devices[MAX_GPUS][MAX_SLICES];

// The profiles of GPU instances. A profile's index in this array is NVML's number for it. The id
// is what an instance reports. Those below 100 are an A100's, and the others are made up.
static const struct {
	unsigned size;
	const char *variant;
	unsigned id;
} profiles[] = {
	{1, "", 19}, {2, "", 14}, {3, "", 9}, {4, "", 5}, {7, "", 0}, {8, "", 105}, {6, "", 106}, {1, "+me", 20}, {2, "+me", 108}, {0, "", 109},
	{1, "+gfx", 110}, {2, "+gfx", 111}, {4, "+gfx", 112}, {1, "-me", 113}, {2, "-me", 114}, {1, "+me.all", 115}, {2, "+me.all", 116},
};

// A compute instance can have only the profiles without a variant.
enum { PROFILES = sizeof profiles / sizeof *profiles, COMPUTE_PROFILES = 7, UNKNOWN_PROFILE_ID = 200 };

static unsigned profile_id(unsigned size, const char *variant)
{
	for (unsigned number = 0; number < PROFILES; number++)
		if (profiles[number].size == size && !strcmp(profiles[number].variant, variant))
			return profiles[number].id;
	return UNKNOWN_PROFILE_ID;
}

static bool has_capability(const char *name)
{
	char path[128];
	unsigned minor = 0;
	snprintf(path, sizeof path, "/proc/driver/nvidia/capabilities/%s", name);
	FILE *file = fopen(path, "re");
	if (!file)
		return false;
	bool known = fscanf(file, "DeviceFileMinor: %u", &minor) == 1;
	fclose(file);
	snprintf(path, sizeof path, "/dev/nvidia-caps/nvidia-cap%u", minor);
	int fd = known ? open_device(path) : -1;
	return fd >= 0 && close(fd) == 0;
}

// On the host, NVIDIA's NVML makes the capabilities' nodes as it needs them. A container
// sees only the slices whose nodes it was given, unless it may monitor them all.
static bool may_see(const struct gpu *gpu, const struct slice *slice)
{
	char name[64];
	snprintf(name, sizeof name, "gpu%u/mig/gi%u/ci0/access", gpu->minor, slice->gpu_instance);
	return !in_gpu_container() || has_capability("mig/monitor") || has_capability(name);
}

int nvmlDeviceGetMigMode(const struct device *device, unsigned *current, unsigned *pending)
{
	CHECK(device);
	struct slice slices[MAX_SLICES];
	*current = *pending = read_slices(device->gpu, slices) >= 0;
	return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(const struct device *device, unsigned *count)
{
	CHECK(device);
	*count = MAX_SLICES;
	return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(const struct device *device, unsigned index, const struct device **handle)
{
	CHECK(device);
	struct slice slices[MAX_SLICES];
	int count = read_slices(device->gpu, slices);
	if (count < 0 || index >= MAX_SLICES)
		return INVALID_ARGUMENT;
	for (int i = 0; i < count; i++) {
		if (may_see(device->gpu, &slices[i]) && index-- == 0) {
			slice_devices[device->gpu->index][i] = (struct device){device->gpu, true, slices[i]};
			*handle = &slice_devices[device->gpu->index][i];
			return SUCCESS;
		}
	}
	return NOT_FOUND;
}

int nvmlDeviceIsMigDeviceHandle(const struct device *device, unsigned *is_mig)
{
	*is_mig = device->is_slice;
	return SUCCESS;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(const struct device *device, const struct device **parent)
{
	*parent = device_of(device->gpu);
	return SUCCESS;
}

int nvmlDeviceGetGpuInstanceId(const struct device *device, unsigned *id)
{
	CHECK(device);
	*id = device->slice.gpu_instance;
	return SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(const struct device *device, unsigned *id)
{
	CHECK(device);
	*id = 0;
	return SUCCESS;
}

struct attributes {
	unsigned multiprocessors, engines[5], gpu_slices, compute_slices;
	unsigned long long mebibytes;
};

int nvmlDeviceGetAttributes_v2(const struct device *device, struct attributes *attributes)
{
	CHECK(device);
	unsigned size = device->slice.size;
	*attributes = (struct attributes){14 * size, {size}, size, size, device->gpu->memory_mib / 8 * size};
	return SUCCESS;
}

int nvmlDeviceGetGpuInstanceById(const struct device *device, unsigned id, const struct device **instance)
{
	CHECK(device);
	for (unsigned i = 0; nvmlDeviceGetMigDeviceHandleByIndex(device, i, instance) == SUCCESS; i++)
		if ((*instance)->slice.gpu_instance == id)
			return SUCCESS;
	return NOT_FOUND;
}

int nvmlGpuInstanceGetComputeInstanceById(const struct device *instance, unsigned id, const struct device **compute_instance)
{
	*compute_instance = instance;
	return id == 0 ? SUCCESS : NOT_FOUND;
}

struct gpu_instance_info {
	const struct device *device;
	unsigned id, profile_id, first_slice, slices;
};

int nvmlGpuInstanceGetInfo(const struct device *instance, struct gpu_instance_info *info)
{
	const struct slice *s = &instance->slice;
	*info = (struct gpu_instance_info){device_of(instance->gpu), s->gpu_instance, profile_id(s->size, s->variant), s->start, s->width};
	return SUCCESS;
}

struct compute_instance_info {
	const struct device *device, *gpu_instance;
	unsigned id, profile_id, first_slice, slices;
};

int nvmlComputeInstanceGetInfo_v2(const struct device *instance, struct compute_instance_info *info)
{
	*info = (struct compute_instance_info){device_of(instance->gpu), instance, 0, profile_id(instance->slice.size, ""), 0, instance->slice.size};
	return SUCCESS;
}

// The next two functions fill in only the first field of a profile's description, the id.
int nvmlDeviceGetGpuInstanceProfileInfo(const struct device *device, unsigned profile, unsigned *id)
{
	if (profile >= PROFILES)
		return INVALID_ARGUMENT;
	*id = profiles[profile].id;
	return SUCCESS;
}

int nvmlGpuInstanceGetComputeInstanceProfileInfo(const struct device *instance, unsigned profile, unsigned engines, unsigned *id)
{
	if (profile >= COMPUTE_PROFILES)
		return NOT_SUPPORTED;
	*id = profiles[profile].id;
	return SUCCESS;
}
