// NVML opens every GPU when it starts and keeps it open, and a GPU that is open cannot be
// reset. NVML has no call to choose GPUs. But it skips a GPU whose node fails to open with
// EPERM, because that is what happens in a container.
//
// Hiding the nodes with a mount namespace or a cgroup would need privileges that the device
// plugin's pod lacks. So this program defines its own open, which the dynamic loader uses for
// NVML's calls instead of the C library's. Go's own calls do not pass through here.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>

// Minors 254 and 255 belong to the modeset and control nodes, not to GPUs.
enum { GPU_MINORS = 254 };

// Both are set before NVML is loaded, and only read afterwards.
static bool restricted, allowed[GPU_MINORS];

void nvshim_allow_gpu(unsigned minor)
{
	restricted = true;
	if (minor < GPU_MINORS)
		allowed[minor] = true;
}

static int open_unless_withheld(const char *symbol, const char *path, int flags, va_list rest)
{
	unsigned minor;
	char more;
	if (restricted && sscanf(path, "/dev/nvidia%u%c", &minor, &more) == 1 && minor < GPU_MINORS && !allowed[minor]) {
		errno = EPERM;
		return -1;
	}
	// If the caller passed no mode, this value is arbitrary, but then open ignores it.
	unsigned mode = va_arg(rest, unsigned);
	return ((int (*)(const char *, int, ...))dlsym(RTLD_NEXT, symbol))(path, flags, mode);
}

#define DEFINE_OPEN(name)                                              \
	int name(const char *path, int flags, ...)                     \
	{                                                              \
		va_list rest;                                          \
		va_start(rest, flags);                                 \
		int fd = open_unless_withheld(#name, path, flags, rest); \
		va_end(rest);                                          \
		return fd;                                             \
	}

DEFINE_OPEN(open)
DEFINE_OPEN(open64)
