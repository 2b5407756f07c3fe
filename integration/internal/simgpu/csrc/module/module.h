// A simulation of NVIDIA's kernel module, on which NVIDIA's own NVML and nvidia-smi run. It
// is a library that is preloaded into each process, and answers the ioctls on the NVIDIA
// nodes from the simulated hardware. It computes nothing.
//
// The simulated module answers "not supported" to a request that it does not know. It also
// records the request in the state file "unsupported", which shows what to implement next.
//
// One lock, taken in libc.c, guards all of the simulated module's variables.
#pragma once
#include <stddef.h>

#include "../machine.h"
#include "interface.h"

// An object is something that a client has allocated and names by a handle.
struct object {
	uint32_t client, parent, handle, class;
	// gpu is NULL for a client itself.
	const struct gpu *gpu;
	// gpu_instance is NO_INSTANCE unless the object is a MIG instance or inside one.
	int gpu_instance;
};

// A control is a command that a client sends to an object.
struct control {
	uint32_t command;
	// size is the minimum size of the parameters, in bytes.
	size_t size;
	enum status (*run)(const struct object *object, void *parameters);
};

// Each table ends with an entry whose run is NULL.
extern const struct control client_controls[], gpu_controls[], mig_controls[];

// libc.c
bool holds(const struct gpu *gpu);

// escapes.c
// serve_ioctl returns 0 or an errno.
int serve_ioctl(int fd, unsigned escape, void *argument, size_t size);
struct object *find_object(uint32_t client, uint32_t handle);
// subscribed_instance returns the GPU instance that an object's client has allocated on the
// object's GPU, or NO_INSTANCE.
int subscribed_instance(const struct object *object);
enum status unsupported(const char *kind, unsigned number);

// client.c
uint32_t gpu_id(const struct gpu *gpu);
uint32_t write_uuid(const char *uuid, uint32_t flags, uint8_t *out);

// mig.c
bool find_slice(const struct gpu *gpu, int gpu_instance, struct slice *slice);

// events.c
enum status subscribe(const struct object *source, uint32_t handle, const struct event_parameters *parameters);
void unsubscribe(int fd);
bool has_event(int fd);
enum status take_event(int fd, struct event_request *request);

enum { VENDOR_NVIDIA = 0x10de, DEVICE_A100 = 0x20b0 };
