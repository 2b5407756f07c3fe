// This library is preloaded into every process of a host with simulated cgroup controllers. It
// lists them in each cgroup.controllers, but only for the hook that limits GPU memory, in a mount
// namespace of that hook's own. runc refuses to read a cgroup's file that is mounted over.
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <ftw.h>
#include <sched.h>
#include <sys/mount.h>

#include "cgroups.h"

static int cover(const char *path, const struct stat *status, int kind, struct FTW *position)
{
	char file[PATH_MAX];
	snprintf(file, sizeof file, "%s/cgroup.controllers", path);
	// Another container's cgroup may vanish meanwhile.
	if (kind == FTW_D && mount(is_delegated(path) ? SIMULATED_CONTROLLERS : "/dev/null", file, NULL, MS_BIND, NULL) < 0 && errno != ENOENT)
		err(1, "cover %s", file);
	return 0;
}

__attribute__((constructor)) static void show_controllers(int argc, char **argv)
{
	if (argc < 2 || strcmp(argv[1], "nvidia-limit-memory") || access(CGROUP_ROOT "/cgroup.controllers", F_OK) < 0)
		return;
	if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0)
		err(1, "make a mount namespace");
	nftw(CGROUP_ROOT, cover, 16, FTW_PHYS);
}
