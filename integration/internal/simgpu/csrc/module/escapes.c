// The ioctls, which the module's source calls escapes, and the tree of objects that
// clients build with them.
#include <errno.h>
#include <string.h>

#include "module.h"

enum { MAX_OBJECTS = 4096, FIRST_CLIENT = 0xc1d00001 };

static struct object objects[MAX_OBJECTS];

enum status unsupported(const char *kind, unsigned number)
{
	record("unsupported", "%s %#x", kind, number);
	return NOT_SUPPORTED;
}

struct object *find_object(uint32_t client, uint32_t handle)
{
	for (int i = 0; i < MAX_OBJECTS; i++)
		if (objects[i].client == client && objects[i].handle == handle)
			return &objects[i];
	return NULL;
}

int subscribed_instance(const struct object *object)
{
	for (struct object *o = objects; o < objects + MAX_OBJECTS; o++)
		if (o->client == object->client && o->gpu == object->gpu && o->class == CLASS_GPU_INSTANCE)
			return o->gpu_instance;
	return NO_INSTANCE;
}

// describe_object completes an object that has inherited its parent's GPU and instance.
static enum status describe_object(struct object *object, const struct alloc_request *request)
{
	const struct device_parameters *device = request->parameters;
	const struct instance_parameters *instance = request->parameters;
	struct slice slice;
	switch (request->class) {
	case CLASS_DEVICE:
		if (!(object->gpu = gpu_at(device->device_instance)))
			return INVALID_ARGUMENT;
		// The process must have the GPU's own node open. Because of this check, the device
		// cgroup also restricts a process that can open the control node.
		return holds(object->gpu) ? OK : INSUFFICIENT_PERMISSIONS;
	case CLASS_SUBDEVICE:
		return object->gpu ? OK : INVALID_ARGUMENT;
	case CLASS_OS_EVENT:
		return subscribe(object, request->handle, request->parameters);
	case CLASS_GPU_INSTANCE:
		object->gpu_instance = instance->id;
		return object->gpu && find_slice(object->gpu, instance->id, &slice) ? OK : INVALID_ARGUMENT;
	case CLASS_COMPUTE_INSTANCE:
		return object->gpu_instance != NO_INSTANCE && instance->id == 0 ? OK : INVALID_ARGUMENT;
	case CLASS_MIG_CONFIG:
	case CLASS_MIG_MONITOR:
		// The driver's library asks for these only when it has opened the capability's node.
		return OK;
	default:
		return unsupported("class", request->class);
	}
}

static enum status allocate(struct alloc_request *request)
{
	static uint32_t next_client = FIRST_CLIENT;
	struct object object, *parent = find_object(request->client, request->parent), *unused = find_object(0, 0);
	if (request->class == CLASS_ROOT || request->class == CLASS_CLIENT) {
		request->handle = next_client++;
		object = (struct object){.client = request->handle, .gpu_instance = NO_INSTANCE};
	} else if (parent && request->client) {
		object = *parent;
		enum status status = describe_object(&object, request);
		if (status != OK)
			return status;
	} else {
		return INVALID_OBJECT_HANDLE;
	}
	if (!unused)
		return INVALID_STATE;
	object.handle = request->handle;
	object.parent = request->parent;
	object.class = request->class;
	*unused = object;
	return OK;
}

static enum status release(const struct free_request *request)
{
	if (!find_object(request->client, request->handle))
		return OBJECT_NOT_FOUND;
	for (struct object *o = objects; o < objects + MAX_OBJECTS; o++)
		if (o->client == request->client && (o->handle == request->handle || request->handle == request->client))
			*o = (struct object){0};
	return OK;
}

static enum status run_control(const struct control_request *request)
{
	const struct object *object = find_object(request->client, request->object);
	if (!object || !request->client)
		return INVALID_OBJECT_HANDLE;
	if (object->gpu && suffers(object->gpu, "lost"))
		return GPU_IS_LOST;
	// A command's upper half is the class of the objects that take it.
	if (request->command >> 16 != (object->gpu ? object->class : CLASS_ROOT))
		return unsupported("control", request->command);
	const struct control *tables[] = {client_controls, gpu_controls, mig_controls};
	for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
		for (const struct control *control = tables[i]; control->run; control++)
			if (control->command == request->command)
				return request->parameters_size < control->size ? INVALID_PARAM_STRUCT : control->run(object, request->parameters);
	return unsupported("control", request->command);
}

static int list_cards(struct card_info *cards, size_t size)
{
	if (size / sizeof *cards < (size_t)gpu_count())
		return EINVAL;
	memset(cards, 0, size);
	for (int i = 0; i < gpu_count(); i++) {
		const struct gpu *gpu = gpu_at(i);
		if (!suffers(gpu, "excluded"))
			*cards++ = (struct card_info){
				.valid = 1, .domain = gpu->domain, .bus = gpu->bus, .slot = gpu->slot, .vendor_id = VENDOR_NVIDIA,
				.device_id = DEVICE_A100, .gpu_id = gpu_id(gpu), .minor = gpu->minor,
			};
	}
	return 0;
}

// If a library's version differs from the module's, check_version refuses the library and
// tells it the module's version.
static int check_version(struct version_check *check)
{
	enum { QUERY = '2' };
	begin_init();
	check->recognised = 1;
	bool matches = !strncmp(check->version, module_version(), sizeof check->version);
	snprintf(check->version, sizeof check->version, "%s", module_version());
	return matches || check->command == QUERY ? 0 : EINVAL;
}

// A client asks for a GPU's status code after an open has failed with EIO.
static int tell_status(struct status_code *code)
{
	const struct gpu *gpu = gpu_at_address(code->domain, code->bus, code->slot);
	if (!gpu)
		return EINVAL;
	code->status = suffers(gpu, "uninitialised") ? RESET_REQUIRED : OK;
	return 0;
}

int serve_ioctl(int fd, unsigned escape, void *argument, size_t size)
{
	switch (escape) {
	case ESCAPE_CHECK_VERSION:
		return check_version(argument);
	case ESCAPE_CARD_INFO:
		return list_cards(argument, size);
	case ESCAPE_STATUS_CODE:
		return tell_status(argument);
	case ESCAPE_ALLOC: {
		struct alloc_request *request = argument;
		*(size == sizeof *request ? &request->with_rights.status : &request->plain.status) = allocate(request);
		return 0;
	}
	case ESCAPE_FREE:
		((struct free_request *)argument)->status = release(argument);
		return 0;
	case ESCAPE_CONTROL:
		((struct control_request *)argument)->status = run_control(argument);
		return 0;
	case ESCAPE_GET_EVENT_DATA:
		((struct event_request *)argument)->status = take_event(fd, argument);
		return 0;
	case ESCAPE_FREE_OS_EVENT:
		unsubscribe(fd);
		// fall through
	case ESCAPE_ALLOC_OS_EVENT:
		((struct os_event *)argument)->status = OK;
		return 0;
	case ESCAPE_NUMA_INFO:
		// The GPU's memory is not a NUMA node of the system.
		*(struct numa_info *)argument = (struct numa_info){.node = -1};
		return 0;
	case ESCAPE_WAIT_OPEN_COMPLETE:
		// Every open has completed by the time that it returns.
		*(struct open_result *)argument = (struct open_result){.status = OK};
		return 0;
	case ESCAPE_REGISTER_FD:
	case ESCAPE_SYS_PARAMS:
		// These tell the module things that only matter for mapping memory.
		return 0;
	default:
		unsupported("ioctl", escape);
		return EINVAL;
	}
}
