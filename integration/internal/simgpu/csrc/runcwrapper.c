// On a real host, every container's /proc and /sys show what the driver publishes. The
// simulated files are mounts, which a container's fresh /proc and /sys lack. This wrapper
// around runc bind-mounts them into each container. The macro RUNC is the path of the real
// runc.
//
// The files must be mounted after runc's mounts and before the product's hook runs, and only
// another prestart hook can run at that point. So the wrapper adds itself to the bundle as
// the first prestart hook, and later puts the original config.json back.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "cgroups.h"

#define HOOK_VERB "show-simulated-kernel"
#define ORIGINAL "config.json.original"

static char *read_all(FILE *file)
{
	char *text = NULL;
	size_t size;
	return file && getdelim(&text, &size, '\0', file) > 0 ? text : NULL;
}

// value_of returns what follows the first key of this name in a JSON text, or NULL. Inside
// a string the quotes would be escaped, so only a key can match.
static char *value_of(char *json, const char *name)
{
	char key[32];
	int length = snprintf(key, sizeof key, "\"%s\":", name);
	char *found = json ? strstr(json, key) : NULL;
	return found ? found + length + strspn(found + length, " \t\n") : NULL;
}

static void add_hook(void)
{
	char self[PATH_MAX], bundle[PATH_MAX], *config = read_all(fopen("config.json", "re"));
	// The hook is there already if an earlier runc failed before it ran the hooks.
	if (!config || *config != '{' || strstr(config, HOOK_VERB) || !realpath("/proc/self/exe", self) || !getcwd(bundle, sizeof bundle))
		return;
	char *prestart = value_of(config, "prestart"), *hooks = value_of(config, "hooks"), *place = config;
	const char *before = "\"hooks\":{\"prestart\":[", *after = "]}";
	if (prestart)
		place = prestart, before = after = "";
	else if (hooks)
		place = hooks, before = "\"prestart\":[", after = "]";
	place++;
	bool last = strchr("]}", place[strspn(place, " \t\n")]);

	FILE *edited = rename("config.json", ORIGINAL) < 0 ? NULL : fopen("config.json", "we");
	if (!edited)
		err(1, "edit config.json");
	fprintf(edited, "%.*s%s{\"path\":\"%s\",\"args\":[\"runc\",\"" HOOK_VERB "\",\"%s\"]}%s%s%s",
		(int)(place - config), config, before, self, bundle, after, last ? "" : ",", place);
	if (fclose(edited))
		err(1, "write config.json");
}

// bind_over mounts the host's path at the same path in the container. It does nothing if the
// container has no filesystem of the given type there.
static void bind_over(const char *root, const char *path, long filesystem)
{
	char target[2 * PATH_MAX];
	struct statfs present;
	snprintf(target, sizeof target, "%s%s", root, path);
	if (statfs(target, &present) == 0 && present.f_type == filesystem && mount(path, target, NULL, MS_BIND, NULL) < 0)
		err(1, "bind %s", path);
}

// NVIDIA's own libraries need the simulated kernel module to be preloaded into every
// process.
static void preload_module(const char *root)
{
	char path[2 * PATH_MAX];
	snprintf(path, sizeof path, "%s/etc/ld.so.preload", root);
	FILE *list = access(STATE "/module.so", F_OK) == 0 ? fopen(path, "we") : NULL;
	if (list && (fputs(STATE "/module.so\n", list) < 0 || fclose(list)))
		err(1, "write %s", path);
}

// A container cannot see the cgroups above its own, so this leaves the list for the simulated
// driver in it.
static void publish_lineage(int pid)
{
	char path[PATH_MAX];
	struct lineage lineage = lineage_of_process(pid);
	FILE *file = lineage.count && lineage_file(pid, path) ? fopen(path, "we") : NULL;
	if (file && (fwrite(&lineage, sizeof lineage, 1, file) != 1 || fchmod(fileno(file), 0644) < 0 || fclose(file)))
		err(1, "write %s", path);
}

static void be_hook(const char *bundle)
{
	char root[PATH_MAX], namespace[64];
	if (chdir(bundle) < 0 || rename(ORIGINAL, "config.json") < 0)
		err(1, "restore config.json");
	char *pid = value_of(read_all(stdin), "pid");
	char *path = value_of(value_of(read_all(fopen("config.json", "re")), "root"), "path");
	if (!pid || !path || !realpath(strtok(path, "\""), root))
		errx(1, "cannot find the container's process or root");
	publish_lineage(atoi(pid));
	snprintf(namespace, sizeof namespace, "/proc/%d/ns/mnt", atoi(pid));
	if (setns(open(namespace, O_RDONLY), CLONE_NEWNS) < 0)
		err(1, "enter %s", namespace);
	bind_over(root, "/proc/driver", PROC_SUPER_MAGIC);
	bind_over(root, "/proc/devices", PROC_SUPER_MAGIC);
	bind_over(root, "/proc/sys/kernel/random/boot_id", PROC_SUPER_MAGIC);
	if (access(SIMULATED_CONTROLLERS, F_OK) == 0)
		bind_over(root, "/proc/cgroups", PROC_SUPER_MAGIC);
	bind_over(root, "/sys/module", SYSFS_MAGIC);
	bind_over(root, "/sys/bus", SYSFS_MAGIC);
	preload_module(root);
}

// bundle_to_create returns NULL unless the arguments make runc create a container.
static const char *bundle_to_create(char **args)
{
	for (; *args && **args == '-'; args++)
		if (args[1] && (!strcmp(*args, "--root") || !strcmp(*args, "--log") || !strcmp(*args, "--log-format") ||
				!strcmp(*args, "--log-level") || !strcmp(*args, "--cgroup-manager")))
			args++;
	if (!*args || (strcmp(*args, "create") && strcmp(*args, "run")))
		return NULL;
	const char *bundle = ".";
	for (; *args; args++) {
		if (!strcmp(*args, "--help"))
			return NULL;
		if (!strcmp(*args, "--bundle") || !strcmp(*args, "-b"))
			bundle = args[1];
	}
	return bundle;
}

int main(int argc, char **argv)
{
	if (argc == 3 && !strcmp(argv[1], HOOK_VERB)) {
		be_hook(argv[2]);
		return 0;
	}
	const char *bundle = bundle_to_create(argv + 1);
	int here = open(".", O_PATH | O_CLOEXEC);
	// A container that starts on a host with GPUs and no driver sees the module once it is loaded.
	int has_gpus = access("/proc/driver/nvidia", F_OK) == 0 || access("/sys/bus/pci/devices/0000:1a:00.0", F_OK) == 0;
	if (bundle && has_gpus && chdir(bundle) == 0) {
		add_hook();
		if (fchdir(here) < 0)
			err(1, "leave the bundle");
	}
	execv(RUNC, argv);
	err(127, RUNC);
}
