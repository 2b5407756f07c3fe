// The cgroups as the simulated driver sees them. The hierarchy is the kernel's own. Only the
// dmem and misc controllers may be simulated, because few test machines have them.
#pragma once
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "machine.h"

#define CGROUP_ROOT "/sys/fs/cgroup"
// This file lists the controllers that the test bed simulates. Without it, the real ones count.
#define SIMULATED_CONTROLLERS STATE "/controllers"
// MEMORY holds the limits, the allocations and the containers' lineages.
#define MEMORY STATE "/memory"

enum backend { NO_BACKEND, MISC, DMEM };
enum { MAX_DEPTH = 16 };

static inline bool file_contains(const char *path, const char *text)
{
	char content[4096] = "";
	FILE *file = fopen(path, "re");
	if (file) {
		content[fread(content, 1, sizeof content - 1, file)] = 0;
		fclose(file);
	}
	return strstr(content, text);
}

// is_delegated is false for a cgroup so deep that the test withholds the simulated controllers.
static inline bool is_delegated(const char *cgroup)
{
	int depth = 0, withheld_from = setting("undelegated_depth");
	for (const char *c = cgroup + strlen(CGROUP_ROOT); *c; c++)
		depth += *c == '/';
	return withheld_from < 0 || depth < withheld_from;
}

static inline bool has_controller(const char *cgroup, enum backend backend)
{
	char path[PATH_MAX + 32];
	const char *name = backend == DMEM ? "dmem" : "misc";
	if (access(SIMULATED_CONTROLLERS, F_OK) == 0)
		return file_contains(SIMULATED_CONTROLLERS, name) && is_delegated(cgroup);
	snprintf(path, sizeof path, "%s/cgroup.controllers", cgroup);
	return file_contains(path, name);
}

// The driver prefers dmem. RmMemacctMode can only lower that choice.
static inline enum backend active_backend(void)
{
	const char *params = "/proc/driver/nvidia/params";
	if (file_contains(params, "RmMemacctMode=0"))
		return NO_BACKEND;
	if (has_controller(CGROUP_ROOT, DMEM) && !file_contains(params, "RmMemacctMode=1"))
		return DMEM;
	return has_controller(CGROUP_ROOT, MISC) ? MISC : NO_BACKEND;
}

// A lineage lists a cgroup and then its ancestors, without the root. An id is an inode number,
// which a new cgroup of the same name does not inherit.
struct lineage {
	enum backend backend;
	int count;
	unsigned long long ids[MAX_DEPTH];
	// charged is the index of the first cgroup that has the backend's controller. The kernel
	// treats the processes of the cgroups before it as members of that one.
	int charged;
};

static inline struct lineage lineage_of(const char *cgroup)
{
	struct lineage lineage = {.backend = active_backend()};
	char path[PATH_MAX];
	snprintf(path, sizeof path, "%s", cgroup);
	for (struct stat status; strlen(path) > strlen(CGROUP_ROOT "/") && lineage.count < MAX_DEPTH && stat(path, &status) == 0;
	     *strrchr(path, '/') = 0) {
		lineage.ids[lineage.count++] = status.st_ino;
		if (!has_controller(path, lineage.backend))
			lineage.charged = lineage.count;
	}
	return lineage;
}

// lineage_of_process works only on the host. The result is empty on cgroup v1.
static inline struct lineage lineage_of_process(int pid)
{
	char path[PATH_MAX], line[PATH_MAX / 2];
	struct lineage lineage = {0};
	snprintf(path, sizeof path, "/proc/%d/cgroup", pid);
	FILE *file = access(CGROUP_ROOT "/cgroup.controllers", F_OK) == 0 ? fopen(path, "re") : NULL;
	while (file && fgets(line, sizeof line, file)) {
		if (!strncmp(line, "0::", 3)) {
			snprintf(path, sizeof path, CGROUP_ROOT "%s", strtok(line + 3, "\n"));
			lineage = lineage_of(path);
		}
	}
	if (file)
		fclose(file);
	return lineage;
}

// lineage_file names the file with the lineage of a process's container. A container is known
// by its mount namespace.
static inline bool lineage_file(int pid, char path[PATH_MAX])
{
	struct stat namespace;
	snprintf(path, PATH_MAX, "/proc/%d/ns/mnt", pid);
	return stat(path, &namespace) == 0 && snprintf(path, PATH_MAX, MEMORY "/lineage-%llu", (unsigned long long)namespace.st_ino) > 0;
}
