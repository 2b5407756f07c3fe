// check does inside a container what a shell cannot.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

// ENXIO comes from behind the device cgroup: the node has no driver.
static void try_open(const char *label, const char *path)
{
	const char *verdict = "allowed";
	if (open(path, O_RDWR) < 0 && errno != ENXIO)
		verdict = errno == EPERM ? "denied (EPERM)" : errno == ENOENT ? "absent" : strerror(errno);
	printf("%s: %s\n", label, verdict);
}

static int make_and_open(const char *number)
{
	unsigned major, minor;
	const char *path = "/dev/check-node";
	if (sscanf(number, "%u:%u", &major, &minor) != 2 || mknod(path, S_IFCHR | 0600, makedev(major, minor)) < 0) {
		perror("mknod");
		return 1;
	}
	try_open(number, path);
	return unlink(path) < 0;
}

static int load(const char *name)
{
	struct link_map *map;
	void *library = dlopen(name, RTLD_NOW);
	if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map) < 0) {
		printf("%s\n", dlerror());
		return 1;
	}
	printf("%s => %s\n", name, map->l_name);
	// Otherwise the next name could be answered from memory.
	return dlclose(library);
}

static int dial(const char *path)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	strncpy(address.sun_path, path, sizeof address.sun_path - 1);
	int failed = connect(socket(AF_UNIX, SOCK_STREAM, 0), (struct sockaddr *)&address, sizeof address) < 0;
	printf("%s: %s\n", path, failed ? strerror(errno) : "connected");
	return failed;
}

static int allocate(const char *mebibytes)
{
	size_t size = (size_t)atoi(mebibytes) << 20;
	volatile char *memory = malloc(size);
	for (size_t i = 0; memory && i < size; i += 4096)
		memory[i] = 1;
	return !memory;
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "pause")) {
		// As a pod's first process, it inherits the orphans.
		signal(SIGCHLD, SIG_IGN);
		return pause();
	}
	int failed = argc < 3;
	for (int i = 2; i < argc; i++) {
		if (!strcmp(argv[1], "open"))
			try_open(argv[i], argv[i]);
		else if (!strcmp(argv[1], "mknod"))
			failed |= make_and_open(argv[i]);
		else if (!strcmp(argv[1], "load"))
			failed |= load(argv[i]);
		else if (!strcmp(argv[1], "dial"))
			failed |= dial(argv[i]);
		else if (!strcmp(argv[1], "allocate"))
			failed |= allocate(argv[i]);
		else
			failed = 1;
	}
	return failed;
}
