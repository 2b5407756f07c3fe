// This file intercepts the C library's functions through which the driver's libraries would
// make system calls to the kernel module.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "module.h"

#define EXPORT __attribute__((visibility("default")))

enum { MAX_FD = 4096, POLL_STEP_MS = 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// files says which descriptors are open on a GPU's node or the control node.
static struct {
	bool is_node;
	unsigned minor;
} files[MAX_FD];

static bool is_node(int fd)
{
	return fd >= 0 && fd < MAX_FD && files[fd].is_node;
}

bool holds(const struct gpu *gpu)
{
	for (int fd = 0; fd < MAX_FD; fd++)
		if (files[fd].is_node && files[fd].minor == gpu->minor)
			return true;
	return false;
}

EXPORT int open(const char *path, int flags, ...)
{
	va_list arguments;
	va_start(arguments, flags);
	int minor, fd = open_node(path, flags, va_arg(arguments, int), &minor);
	va_end(arguments);
	if (minor < 0 || fd < 0 || fd >= MAX_FD)
		return fd;
	pthread_mutex_lock(&lock);
	files[fd].is_node = true;
	files[fd].minor = minor;
	pthread_mutex_unlock(&lock);
	return fd;
}

EXPORT int open64(const char *path, int flags, ...) __attribute__((alias("open")));

static ssize_t bind_gpu(void *unused, const char *address, size_t size)
{
	unsigned domain, bus, slot;
	int fields = sscanf(strndupa(address, size), "%x:%x:%x", &domain, &bus, &slot);
	const struct gpu *gpu = fields == 3 ? gpu_at_address(domain, bus, slot) : NULL;
	if (!gpu)
		return 0;
	rebind(gpu);
	return size;
}

// To reset a GPU, NVML opens its node as a stream, and then writes to the sysfs files
// unbind, reset and bind. Only the write to bind needs a simulated effect.
EXPORT FILE *fopen(const char *path, const char *mode)
{
	if (!strcmp(path, "/sys/bus/pci/drivers/nvidia/bind"))
		return fopencookie(NULL, mode, (cookie_io_functions_t){.write = bind_gpu});
	FILE *file = ((FILE *(*)(const char *, const char *))dlsym(RTLD_NEXT, "fopen"))(path, mode);
	int fd = file || errno != ENXIO ? -1 : open_node(path, O_RDONLY, 0, NULL);
	if (fd < 0)
		return file;
	// The stream belongs to no client of the module, so drop the lock that marks the GPU as
	// in use.
	fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
	return fdopen(fd, "r");
}

EXPORT int close(int fd)
{
	if (is_node(fd)) {
		pthread_mutex_lock(&lock);
		unsubscribe(fd);
		files[fd].is_node = false;
		pthread_mutex_unlock(&lock);
	}
	return ((int (*)(int))dlsym(RTLD_NEXT, "close"))(fd);
}

EXPORT int ioctl(int fd, unsigned long request, ...)
{
	va_list arguments;
	va_start(arguments, request);
	void *argument = va_arg(arguments, void *);
	va_end(arguments);
	if (!is_node(fd))
		return syscall(SYS_ioctl, fd, request, argument);
	pthread_mutex_lock(&lock);
	int error = serve_ioctl(fd, _IOC_NR(request), argument, _IOC_SIZE(request));
	pthread_mutex_unlock(&lock);
	errno = error;
	return error ? -1 : 0;
}

// When NVML waits for events, it polls only device nodes. So a call that includes any other
// file is left to the kernel.
EXPORT int poll(struct pollfd *fds, nfds_t count, int timeout_ms)
{
	bool only_nodes = count > 0;
	for (nfds_t i = 0; i < count; i++)
		only_nodes &= is_node(fds[i].fd);
	if (!only_nodes)
		return ((int (*)(struct pollfd *, nfds_t, int))dlsym(RTLD_NEXT, "poll"))(fds, count, timeout_ms);
	for (int waited = 0;; waited += POLL_STEP_MS) {
		int ready = 0;
		pthread_mutex_lock(&lock);
		for (nfds_t i = 0; i < count; i++) {
			fds[i].revents = has_event(fds[i].fd) ? fds[i].events & (POLLIN | POLLPRI) : 0;
			ready += fds[i].revents != 0;
		}
		pthread_mutex_unlock(&lock);
		if (ready || (timeout_ms >= 0 && waited >= timeout_ms))
			return ready;
		usleep(POLL_STEP_MS * 1000);
	}
}
