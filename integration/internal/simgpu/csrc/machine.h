// The simulated hardware, which both the simulated NVML and the simulated kernel module
// read. Its state is a folder of small files that the tests change while programs run. The
// folder is under /proc/driver, so containers see it too.
#pragma once
#include <stdbool.h>
#include <stdio.h>

// The libraries that include this file must not export its symbols.
#pragma GCC visibility push(hidden)

#define STATE "/proc/driver/simgpu"

enum { GPU_MAJOR = 195, CONTROL_MINOR = 255 };
enum { MAX_GPUS = 32, MAX_SLICES = 7, NVLINKS = 2, NO_INSTANCE = -1 };

struct gpu {
	// index is the GPU's position among all GPUs of the host. NVML's index for the GPU is
	// the same only while NVML lists every GPU.
	int index;
	char uuid[48], name[64];
	unsigned minor, domain, bus, slot, memory_mib, arch_major, arch_minor;
};

// A slice is a MIG device that fills its GPU instance.
struct slice {
	char uuid[48];
	unsigned gpu_instance, size;
	// start and width say which eighths of the GPU's memory the instance occupies.
	unsigned start, width;
	// variant is what follows the memory in the profile's name, such as "+me", or "".
	char variant[16];
};

struct xid {
	int gpu, number, gpu_instance;
};

int gpu_count(void);
const struct gpu *gpu_at(int index);
const struct gpu *gpu_with_minor(unsigned minor);
const struct gpu *gpu_at_address(unsigned domain, unsigned bus, unsigned slot);

// nvlink_peer returns the GPU at the far end of all of a GPU's NVLinks, or NULL.
const struct gpu *nvlink_peer(const struct gpu *gpu);

// setting returns the number in a state file, or -1 if there is no such file.
int setting(const char *name);
// suffers reports whether the state file of a fault names this GPU.
bool suffers(const struct gpu *gpu, const char *fault);
void set_fault(const struct gpu *gpu, const char *fault, bool present);
// record adds a line to a state file.
__attribute__((format(printf, 2, 3))) void record(const char *name, const char *format, ...);

// read_slices returns how many slices a GPU has, or -1 if its MIG mode is off.
int read_slices(const struct gpu *gpu, struct slice slices[MAX_SLICES]);

// Each reader keeps its position in the list of Xids as a byte offset. The offset starts at
// xids_end(), and next_xid advances it.
long xids_end(void);
bool next_xid(long *offset, struct xid *xid);

// module_version returns "" while the module is not loaded.
const char *module_version(void);

bool in_gpu_container(void);

// begin_init counts a start of NVML on the host, and delays or crashes that start if a test
// has asked for that.
void begin_init(void);

// is_held reports whether any process has the GPU's node open.
bool is_held(const struct gpu *gpu);

// rebind simulates the last step of a reset: the kernel binds the GPU to the module again,
// and the GPU's faults are cleared.
void rebind(const struct gpu *gpu);

// open_node is like open(2), but behaves as if a driver served the NVIDIA device nodes. It
// first opens the real node, so the node's mode and the device cgroup decide about access as
// they do on a real host. It then returns a descriptor of a regular file that has the node's
// name, which lets the tests see in /proc/PID/fd who holds a GPU. If minor is not NULL, it
// is set to the minor of a GPU's node or the control node, and to -1 for any other file.
int open_node(const char *path, int flags, int mode, int *minor);

#pragma GCC visibility pop
