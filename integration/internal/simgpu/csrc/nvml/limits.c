// Memory limits on cgroups, and the allocations that count against them. This follows nvml.h,
// the chapter on memory partitioning in NVIDIA's MPS manual, and the behaviour of the open
// kernel module 615. It has not been compared with a GPU.
#include "nvml.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/file.h>

#include "../cgroups.h"

#define UNLIMITED -1ULL

struct limits {
	unsigned long long soft, hard;
};

// A charge is one allocation. It counts for as long as a process has its file locked.
struct charge {
	unsigned long long bytes, cgroups[MAX_DEPTH];
};

static unsigned long long size_of(const struct gpu *gpu)
{
	return (unsigned long long)gpu->memory_mib << 20;
}

// lock returns a descriptor that keeps other processes out of MEMORY until it is closed.
static int lock(void)
{
	int fd = open(MEMORY, O_RDONLY | O_CLOEXEC);
	flock(fd, LOCK_EX);
	return fd;
}

static FILE *open_limits(const struct gpu *gpu, unsigned long long cgroup, const char *mode)
{
	char path[128];
	snprintf(path, sizeof path, MEMORY "/limits-%d-%llu", gpu->index, cgroup);
	return fopen(path, mode);
}

// load reports whether the cgroup was ever given limits.
static bool load(const struct gpu *gpu, unsigned long long cgroup, struct limits *limits)
{
	*limits = (struct limits){0, UNLIMITED};
	FILE *file = open_limits(gpu, cgroup, "re");
	bool found = file && fscanf(file, "%llu %llu", &limits->soft, &limits->hard) == 2;
	if (file)
		fclose(file);
	return found;
}

static void store(const struct gpu *gpu, unsigned long long cgroup, struct limits limits)
{
	FILE *file = open_limits(gpu, cgroup, "we");
	if (!file)
		abort();
	fprintf(file, "%llu %llu\n", limits.soft, limits.hard);
	fchmod(fileno(file), 0644);
	fclose(file);
}

static glob_t files_of(const struct gpu *gpu, const char *kind)
{
	char pattern[128];
	glob_t files = {0};
	snprintf(pattern, sizeof pattern, MEMORY "/%s-%d-*", kind, gpu->index);
	glob(pattern, 0, NULL, &files);
	return files;
}

void shut_down_if_idle(const struct gpu *gpu)
{
	if (!suffers(gpu, "not_persistent") || is_held(gpu))
		return;
	glob_t files = files_of(gpu, "limits");
	for (size_t i = 0; i < files.gl_pathc; i++)
		unlink(files.gl_pathv[i]);
	globfree(&files);
}

// used_by returns the bytes that are charged to a cgroup, or to anyone if cgroup is 0.
static unsigned long long used_by(const struct gpu *gpu, unsigned long long cgroup)
{
	unsigned long long used = 0;
	glob_t files = files_of(gpu, "charge");
	for (size_t i = 0; i < files.gl_pathc; i++) {
		struct charge charge;
		int fd = open(files.gl_pathv[i], O_RDONLY | O_CLOEXEC);
		if (flock(fd, LOCK_SH | LOCK_NB) == 0) {
			unlink(files.gl_pathv[i]);
		} else if (read(fd, &charge, sizeof charge) == sizeof charge) {
			bool counts = !cgroup;
			for (int j = 0; j < MAX_DEPTH; j++)
				counts |= charge.cgroups[j] == cgroup;
			used += counts ? charge.bytes : 0;
		}
		close(fd);
	}
	globfree(&files);
	return used;
}

// Under dmem, NVML adds the change of a soft limit to every ancestor. Nothing takes it back when
// the cgroup is removed. The kernel keeps a hard limit that the new one would put below the use.
static int set_dmem(const struct gpu *gpu, const struct lineage *lineage, struct limits wanted)
{
	struct limits old, above;
	if (!lineage->count || lineage->charged)
		return NOT_FOUND;
	load(gpu, lineage->ids[0], &old);
	if (used_by(gpu, lineage->ids[0]) > wanted.hard)
		wanted.hard = old.hard;
	store(gpu, lineage->ids[0], wanted);
	for (int i = 1; i < lineage->count; i++) {
		load(gpu, lineage->ids[i], &above);
		above.soft = above.soft + wanted.soft < old.soft ? 0 : above.soft + wanted.soft - old.soft;
		store(gpu, lineage->ids[i], above);
	}
	return SUCCESS;
}

// Under misc, the driver accepts limits even for a cgroup that lacks the controller, and to which
// nothing is therefore ever charged.
static int set_misc(const struct gpu *gpu, const struct lineage *lineage, struct limits wanted)
{
	if (!lineage->count)
		return NOT_SUPPORTED;
	if (used_by(gpu, lineage->ids[0]) > wanted.hard)
		return INVALID_ARGUMENT;
	store(gpu, lineage->ids[0], wanted);
	return SUCCESS;
}

struct call {
	const char *cgroup;
	struct limits limits;
	// Only the call that reads the limits has this field.
	unsigned long long used;
};

static int refusal(const struct device *device, const struct call *call)
{
	struct slice slices[MAX_SLICES];
	if (!call || !call->cgroup)
		return INVALID_ARGUMENT;
	if (device->is_slice || read_slices(device->gpu, slices) >= 0 || active_backend() == NO_BACKEND)
		return NOT_SUPPORTED;
	return strncmp(call->cgroup, CGROUP_ROOT, strlen(CGROUP_ROOT)) || access(call->cgroup, F_OK) < 0 ? OPERATING_SYSTEM : SUCCESS;
}

int nvmlDeviceSetMemoryLimits_v1(const struct device *device, const struct call *call)
{
	CHECK(device);
	int status = geteuid() ? NO_PERMISSION : refusal(device, call);
	if (status)
		return status;
	struct limits wanted = call->limits;
	if (wanted.soft > wanted.hard || wanted.soft > size_of(device->gpu) || (wanted.hard > size_of(device->gpu) && wanted.hard != UNLIMITED))
		return INVALID_ARGUMENT;
	record("limits", "%s %s %llu %llu", device->gpu->uuid, call->cgroup, wanted.soft, wanted.hard);
	if (suffers(device->gpu, "ignores_limits"))
		return SUCCESS;
	struct lineage lineage = lineage_of(call->cgroup);
	int fd = lock();
	status = (lineage.backend == DMEM ? set_dmem : set_misc)(device->gpu, &lineage, wanted);
	close(fd);
	return status;
}

// Under dmem, this answers for the nearest cgroup that has the controller, and under misc for the
// nearest that has limits.
int nvmlDeviceGetMemoryLimits_v1(const struct device *device, struct call *call)
{
	CHECK(device);
	int status = refusal(device, call);
	if (status)
		return status;
	struct lineage lineage = lineage_of(call->cgroup);
	bool is_dmem = lineage.backend == DMEM;
	int fd = lock();
	status = is_dmem ? NOT_FOUND : NOT_SUPPORTED;
	for (int i = is_dmem ? lineage.charged : 0; status && i < lineage.count; i++) {
		if (load(device->gpu, lineage.ids[i], &call->limits) || is_dmem) {
			call->used = used_by(device->gpu, lineage.ids[i]);
			status = SUCCESS;
		}
	}
	close(fd);
	return status;
}

static struct lineage own_lineage(void)
{
	char path[PATH_MAX];
	struct lineage lineage = {0};
	if (!in_gpu_container())
		return lineage_of_process(getpid());
	FILE *file = lineage_file(getpid(), path) ? fopen(path, "re") : NULL;
	if (file && (fread(&lineage, sizeof lineage, 1, file) != 1 || fclose(file)))
		abort();
	return lineage;
}

// simgpuAllocate is no function of NVIDIA's NVML. It takes GPU memory until the process ends.
// Under dmem every cgroup above the process is charged, and under misc only the nearest that has
// limits.
int simgpuAllocate(const struct device *device, unsigned long long bytes)
{
	const struct gpu *gpu = device->gpu;
	struct lineage lineage = own_lineage();
	struct charge charge = {.bytes = bytes};
	int fd = lock();
	bool fits = used_by(gpu, 0) + bytes <= size_of(gpu);
	for (int i = lineage.charged; i < lineage.count && !suffers(gpu, "unenforced_limits"); i++) {
		struct limits limits;
		if (!load(gpu, lineage.ids[i], &limits) && lineage.backend != DMEM)
			continue;
		charge.cgroups[i] = lineage.ids[i];
		fits &= used_by(gpu, lineage.ids[i]) + bytes <= limits.hard;
		if (lineage.backend != DMEM)
			break;
	}
	if (fits) {
		char path[128];
		snprintf(path, sizeof path, MEMORY "/charge-%d-XXXXXX", gpu->index);
		int held = mkstemp(path);
		if (held < 0 || fchmod(held, 0644) < 0 || flock(held, LOCK_EX) < 0 || write(held, &charge, sizeof charge) != sizeof charge)
			abort();
	}
	close(fd);
	return fits ? SUCCESS : OUT_OF_MEMORY;
}
