// showdriver is a prestart hook that binds the simulated /proc/driver into the
// container, where the kernel would have it. It is C so that it costs little.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>

int main(void)
{
	static char state[1 << 16];
	char bundle[1024], path[2048];
	int pid;
	if (!fread(state, 1, sizeof state - 1, stdin) || sscanf(strstr(state, "\"pid\":"), "\"pid\":%d", &pid) != 1 ||
	    sscanf(strstr(state, "\"bundle\":"), "\"bundle\":\"%1023[^\"]", bundle) != 1)
		return 1;
	snprintf(path, sizeof path, "/proc/%d/ns/mnt", pid);
	if (setns(open(path, O_RDONLY), CLONE_NEWNS) < 0)
		return 1;
	snprintf(path, sizeof path, "%s/rootfs/proc/driver", bundle);
	return mount("/proc/driver", path, NULL, MS_BIND, NULL) < 0;
}
