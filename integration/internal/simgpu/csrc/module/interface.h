// The part of the kernel module's interface that the simulated module implements. The
// numbers and layouts are those that NVIDIA/open-gpu-kernel-modules publishes for 535 and
// 550. Each group names the header that it follows. Where 550 has added fields at the end of
// a structure, they are left out.
#pragma once
#include <stdint.h>

// nvstatuscodes.h
enum status {
	OK = 0,
	GPU_IS_LOST = 0x0f,
	INSUFFICIENT_PERMISSIONS = 0x1b,
	INVALID_ARGUMENT = 0x1f,
	INVALID_OBJECT_HANDLE = 0x33,
	INVALID_PARAM_STRUCT = 0x3a,
	INVALID_STATE = 0x40,
	NOT_SUPPORTED = 0x56,
	OBJECT_NOT_FOUND = 0x57,
	OPERATING_SYSTEM = 0x59,
	RESET_REQUIRED = 0x62,
};

// nv-ioctl-numbers.h and nv_escape.h
enum escape {
	ESCAPE_FREE = 0x29,
	ESCAPE_CONTROL = 0x2a,
	ESCAPE_ALLOC = 0x2b,
	ESCAPE_GET_EVENT_DATA = 0x52,
	ESCAPE_CARD_INFO = 200,
	ESCAPE_REGISTER_FD = 201,
	ESCAPE_ALLOC_OS_EVENT = 206,
	ESCAPE_FREE_OS_EVENT = 207,
	ESCAPE_STATUS_CODE = 209,
	ESCAPE_CHECK_VERSION = 210,
	ESCAPE_SYS_PARAMS = 214,
	ESCAPE_NUMA_INFO = 215,
	ESCAPE_WAIT_OPEN_COMPLETE = 218,
};

// nv-ioctl.h and nv-ioctl-numa.h
struct card_info {
	uint8_t valid;
	uint32_t domain;
	uint8_t bus, slot, function;
	uint16_t vendor_id, device_id;
	uint32_t gpu_id;
	uint16_t interrupt_line;
	uint64_t registers_address, registers_size, memory_address, memory_size;
	uint32_t minor;
	uint8_t device_name[10];
};

struct version_check {
	uint32_t command, recognised;
	char version[64];
};

struct status_code {
	uint32_t domain;
	uint8_t bus, slot;
	uint32_t status;
};

struct os_event {
	uint32_t client, device, fd, status;
};

struct numa_info {
	int32_t node, status;
};

struct open_result {
	int32_t error;
	uint32_t status;
};

// nvos.h and nv-unix-nvos-params-wrappers.h
struct alloc_request {
	uint32_t client, parent, handle, class;
	void *parameters;
	// The status follows at one of two offsets. The request's size shows which one applies.
	union {
		struct { uint32_t parameters_size, status; } plain;
		struct { void *rights; uint32_t parameters_size, flags, status; } with_rights;
	};
};

struct free_request {
	uint32_t client, parent, handle, status;
};

struct control_request {
	uint32_t client, object, command, flags;
	void *parameters;
	uint32_t parameters_size, status;
};

struct event_data {
	uint32_t object, notifier, info32;
	uint16_t info16;
};

struct event_request {
	struct event_data *event;
	uint32_t more, status;
};

// class/cl*.h
enum class {
	CLASS_ROOT = 0x0000,
	CLASS_CLIENT = 0x0041,
	CLASS_OS_EVENT = 0x0079,
	CLASS_DEVICE = 0x0080,
	CLASS_SUBDEVICE = 0x2080,
	CLASS_GPU_INSTANCE = 0xc637,
	CLASS_COMPUTE_INSTANCE = 0xc638,
	CLASS_MIG_CONFIG = 0xc639,
	CLASS_MIG_MONITOR = 0xc640,
};

struct device_parameters {
	uint32_t device_instance;
};

struct event_parameters {
	uint32_t client, source, class, notifier;
	uint64_t fd;
};

// A GPU instance and a compute instance are both allocated with these parameters.
struct instance_parameters {
	uint64_t capability_fd;
	uint32_t id;
};

enum { NOTIFIER_RC_ERROR = 37, NOTIFIER_INDEX_MASK = 0xffff };

enum { UUID_BINARY = 2 };

enum { INVALID_ID = 0xffffffff, ALL_IDS = 0xffff, MAX_IDS = 32 };

// Many controls take a list of queries. The client sets each item's index, and the module
// fills in its value.
struct info_list {
	uint32_t count;
	struct { uint32_t index, value; } items[];
};
