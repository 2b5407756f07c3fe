// The calls about sensors, memory errors and processes. Each returns NOT_SUPPORTED until a test
// has set its reading for the device.
#include "nvml.h"

enum { INSUFFICIENT_SIZE = 7, MAX_VALUES = 64, SLOWDOWN_THRESHOLD = 1 };

struct reading {
	int count;
	unsigned long long values[MAX_VALUES];
};

static struct reading read_reading(const struct device *device, const char *name)
{
	char path[128];
	snprintf(path, sizeof path, STATE "/%s-%s", name, device->is_slice ? device->slice.uuid : device->gpu->uuid);
	struct reading reading = {0};
	FILE *file = fopen(path, "re");
	if (!file)
		return reading;
	while (reading.count < MAX_VALUES && fscanf(file, "%llu", &reading.values[reading.count]) == 1)
		reading.count++;
	fclose(file);
	return reading;
}

// READ declares the variable reading, or returns from the calling function.
#define READ(device, name)                                   \
	CHECK(device);                                       \
	struct reading reading = read_reading(device, name); \
	if (!reading.count)                                  \
		return NOT_SUPPORTED

int nvmlDeviceGetTemperature(const struct device *device, int sensor, unsigned *celsius)
{
	READ(device, "temperature");
	*celsius = reading.values[0];
	return sensor == 0 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetTemperatureThreshold(const struct device *device, int threshold, unsigned *celsius)
{
	READ(device, "temperature");
	*celsius = reading.values[1];
	return threshold == SLOWDOWN_THRESHOLD ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetPowerUsage(const struct device *device, unsigned *milliwatts)
{
	READ(device, "power");
	*milliwatts = reading.values[0];
	return SUCCESS;
}

int nvmlDeviceGetEnforcedPowerLimit(const struct device *device, unsigned *milliwatts)
{
	READ(device, "power");
	*milliwatts = reading.values[1];
	return SUCCESS;
}

// Like an older driver, this library lacks the call's newer name.
int nvmlDeviceGetCurrentClocksThrottleReasons(const struct device *device, unsigned long long *reasons)
{
	READ(device, "throttle");
	*reasons = reading.values[0];
	return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(const struct device *device, unsigned uncorrected, unsigned aggregate, unsigned long long *count)
{
	READ(device, "ecc");
	if (uncorrected > 1 || aggregate > 1)
		return INVALID_ARGUMENT;
	*count = reading.values[2 * aggregate + uncorrected];
	return SUCCESS;
}

int nvmlDeviceGetRemappedRows(const struct device *device, unsigned *correctable, unsigned *uncorrectable, unsigned *pending, unsigned *failed)
{
	READ(device, "rows");
	*correctable = reading.values[0];
	*uncorrectable = reading.values[1];
	*pending = reading.values[2];
	*failed = reading.values[3];
	return SUCCESS;
}

struct memory_v2 {
	unsigned version;
	unsigned long long total, reserved, free, used;
};

// This function fills in only the memory in use.
int nvmlDeviceGetMemoryInfo_v2(const struct device *device, struct memory_v2 *memory)
{
	READ(device, "workload");
	memory->used = reading.values[0];
	return memory->version == (2 << 24 | sizeof *memory) ? SUCCESS : INVALID_ARGUMENT;
}

struct addressing_mode {
	unsigned version, value;
};

int nvmlDeviceGetAddressingMode(const struct device *device, struct addressing_mode *mode)
{
	READ(device, "addressing");
	mode->value = reading.values[0];
	return mode->version == (1 << 24 | sizeof *mode) ? SUCCESS : INVALID_ARGUMENT;
}

struct process {
	unsigned pid;
	unsigned long long bytes;
	unsigned gpu_instance, compute_instance;
};

int nvmlDeviceGetComputeRunningProcesses_v3(const struct device *device, unsigned *count, struct process *processes)
{
	READ(device, "processes");
	unsigned room = *count;
	*count = reading.count / 2;
	if (room < *count)
		return INSUFFICIENT_SIZE;
	for (unsigned i = 0; i < *count; i++)
		processes[i] = (struct process){reading.values[2 * i], reading.values[2 * i + 1], NO_INSTANCE, NO_INSTANCE};
	return SUCCESS;
}
