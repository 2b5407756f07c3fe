#define _GNU_SOURCE
#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static struct gpu gpus[MAX_GPUS];
static int count;

static FILE *open_state(const char *name, const char *mode)
{
	char path[128];
	snprintf(path, sizeof path, STATE "/%s", name);
	return fopen(path, mode);
}

static void read_gpus(void)
{
	FILE *file = open_state("gpus", "re");
	for (struct gpu *g = gpus; file && count < MAX_GPUS; g++) {
		if (fscanf(file, "%47s %u %x:%x:%x.0 %u %u.%u %63[^\n]", g->uuid, &g->minor, &g->domain, &g->bus, &g->slot,
			   &g->memory_mib, &g->arch_major, &g->arch_minor, g->name) != 9)
			break;
		g->index = count++;
	}
	if (file)
		fclose(file);
}

int gpu_count(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, read_gpus);
	return count;
}

const struct gpu *gpu_at(int index)
{
	return index >= 0 && index < gpu_count() ? &gpus[index] : NULL;
}

const struct gpu *gpu_with_minor(unsigned minor)
{
	for (int i = 0; i < gpu_count(); i++)
		if (gpus[i].minor == minor)
			return &gpus[i];
	return NULL;
}

const struct gpu *gpu_at_address(unsigned domain, unsigned bus, unsigned slot)
{
	for (int i = 0; i < gpu_count(); i++)
		if (gpus[i].domain == domain && gpus[i].bus == bus && gpus[i].slot == slot)
			return &gpus[i];
	return NULL;
}

// NVLinks join the GPUs 0 and 2, 1 and 3, 4 and 5, 6 and 7, and so on.
const struct gpu *nvlink_peer(const struct gpu *gpu)
{
	return gpu_at(gpu->index ^ (gpu->index < 4 ? 2 : 1));
}

int setting(const char *name)
{
	int value = -1;
	FILE *file = open_state(name, "re");
	if (file) {
		if (fscanf(file, "%d", &value) != 1)
			value = -1;
		fclose(file);
	}
	return value;
}

bool suffers(const struct gpu *gpu, const char *fault)
{
	return setting(fault) == gpu->index;
}

void set_fault(const struct gpu *gpu, const char *fault, bool present)
{
	FILE *file = present != suffers(gpu, fault) ? open_state(fault, "we") : NULL;
	if (file) {
		fprintf(file, "%d", present ? gpu->index : -1);
		fclose(file);
	}
}

void record(const char *name, const char *format, ...)
{
	FILE *file = open_state(name, "ae");
	if (!file)
		return;
	va_list arguments;
	va_start(arguments, format);
	vfprintf(file, format, arguments);
	va_end(arguments);
	fputc('\n', file);
	fclose(file);
}

int read_slices(const struct gpu *gpu, struct slice slices[MAX_SLICES])
{
	char line[128];
	snprintf(line, sizeof line, "mig%d", gpu->index);
	FILE *file = open_state(line, "re");
	if (!file)
		return -1;
	int found = 0;
	for (; found < MAX_SLICES && fgets(line, sizeof line, file); found++) {
		struct slice *s = memset(&slices[found], 0, sizeof *s);
		sscanf(line, "%47s %u %u %u %u %15s", s->uuid, &s->start, &s->width, &s->gpu_instance, &s->size, s->variant);
	}
	fclose(file);
	return found;
}

long xids_end(void)
{
	struct stat status;
	return stat(STATE "/xids", &status) < 0 ? 0 : status.st_size;
}

bool next_xid(long *offset, struct xid *xid)
{
	FILE *file = open_state("xids", "re");
	if (!file)
		return false;
	bool found = !fseek(file, *offset, SEEK_SET) && fscanf(file, "%d %d %d\n", &xid->gpu, &xid->number, &xid->gpu_instance) == 3;
	if (found)
		*offset = ftell(file);
	fclose(file);
	return found;
}

const char *module_version(void)
{
	static char version[32];
	FILE *file = fopen("/sys/module/nvidia/version", "re");
	if (!file || fscanf(file, "%31s", version) != 1)
		version[0] = 0;
	if (file)
		fclose(file);
	return version;
}

bool in_gpu_container(void)
{
	return access("/usr/lib/nvidia-host", F_OK) == 0;
}

void begin_init(void)
{
	if (in_gpu_container())
		return;
	record("inits", "%d", getpid());
	if (setting("crash") > 0)
		*(volatile int *)0 = 0;
	for (int waited = 0; waited < setting("delay_ms"); waited += 10)
		usleep(10000);
}

// A process that has a device node open holds a read lock on the regular file that replaces
// the node, so is_held looks for such a lock.
bool is_held(const struct gpu *gpu)
{
	char path[64];
	snprintf(path, sizeof path, STATE "/nodes/nvidia%u", gpu->minor);
	struct flock lock = {.l_type = F_WRLCK};
	int fd = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC, 0);
	bool held = fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
	syscall(SYS_close, fd);
	return held;
}

void rebind(const struct gpu *gpu)
{
	char link[96];
	snprintf(link, sizeof link, "/sys/bus/pci/devices/%04x:%02x:%02x.0/driver", gpu->domain, gpu->bus, gpu->slot);
	if (unlink(link) < 0 || symlink("../../drivers/nvidia", link) < 0)
		perror(link);
	set_fault(gpu, "drained", false);
	set_fault(gpu, "needs_reset", false);
}

// refusal returns the error with which the module refuses to open a node, or 0.
static int refusal(unsigned minor)
{
	const struct gpu *gpu = gpu_with_minor(minor);
	if (minor == CONTROL_MINOR)
		return 0;
	if (!gpu)
		return ENODEV;
	if (suffers(gpu, "excluded"))
		return EPERM;
	return suffers(gpu, "uninitialised") ? EIO : 0;
}

int open_node(const char *path, int flags, int mode, int *minor)
{
	if (minor)
		*minor = -1;
	// ENXIO means that the kernel's access checks passed, and that no driver serves the
	// device number.
	int fd = syscall(SYS_openat, AT_FDCWD, path, flags, mode);
	if (fd >= 0 || errno != ENXIO)
		return fd;
	struct stat node;
	int error = ENXIO;
	char stand_in[64] = "";
	if (stat(path, &node) == 0 && *module_version()) {
		unsigned number = minor(node.st_rdev);
		if (strstr(path, "/nvidia-caps/")) {
			snprintf(stand_in, sizeof stand_in, STATE "/nodes/nvidia-cap");
		} else if (major(node.st_rdev) == GPU_MAJOR && !(error = refusal(number))) {
			snprintf(stand_in, sizeof stand_in, number == CONTROL_MINOR ? STATE "/nodes/nvidiactl" : STATE "/nodes/nvidia%u", number);
			if (minor)
				*minor = number;
		}
	}
	if (!*stand_in) {
		errno = error;
		return -1;
	}
	fd = syscall(SYS_openat, AT_FDCWD, stand_in, O_RDONLY | (flags & O_CLOEXEC), 0);
	if (fd >= 0)
		fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK});
	return fd;
}
