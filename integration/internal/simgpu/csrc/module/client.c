// The controls on a client, which concern the module and its list of GPUs. They follow
// the headers in ctrl0000/.
#include <string.h>

#include "module.h"

uint32_t gpu_id(const struct gpu *gpu)
{
	return (gpu->index + 1) << 8;
}

static const struct gpu *gpu_with_id(uint32_t id)
{
	return id & 0xff ? NULL : gpu_at((id >> 8) - 1);
}

// A GPU counts as attached, and as in use, while any process has it open. nvidia-smi refuses
// to reset a GPU that is in use.
static bool is_attached(const struct gpu *gpu)
{
	return gpu && is_held(gpu);
}

struct build_version {
	uint32_t string_size;
	char *driver_version, *version, *title;
	uint32_t changelist, official_changelist;
};

static enum status get_build_version(const struct object *client, void *parameters)
{
	struct build_version *p = parameters;
	// A first call without buffers asks how large they must be.
	if (!p->driver_version || !p->version || !p->title) {
		p->string_size = 64;
		return OK;
	}
	snprintf(p->driver_version, p->string_size, "%s", module_version());
	snprintf(p->version, p->string_size, "%s", module_version());
	snprintf(p->title, p->string_size, "Stand-in");
	return OK;
}

struct handle_info {
	uint32_t handle, question;
	uint64_t answer;
};

static enum status get_handle_info(const struct object *client, void *parameters)
{
	enum { PARENT = 1, CLASS = 2 };
	struct handle_info *p = parameters;
	const struct object *object = find_object(client->client, p->handle);
	if (!object)
		return INVALID_OBJECT_HANDLE;
	p->answer = p->question == PARENT ? object->parent : object->class;
	return p->question == PARENT || p->question == CLASS ? OK : INVALID_ARGUMENT;
}

struct peer_caps {
	uint32_t ids[MAX_IDS], count, caps;
};

static enum status get_peer_caps(const struct object *client, void *parameters)
{
	enum { WRITES = 1, READS = 2, NVLINK = 8 };
	struct peer_caps *p = parameters;
	const struct gpu *first = gpu_with_id(p->ids[0]);
	if (p->count != 2 || !first)
		return unsupported("peer caps for a number of GPUs,", p->count);
	p->caps = WRITES | READS | (nvlink_peer(first) == gpu_with_id(p->ids[1]) ? NVLINK : 0);
	return OK;
}

struct id_list {
	uint32_t ids[MAX_IDS];
};

struct probed_ids {
	uint32_t ids[MAX_IDS], excluded[MAX_IDS];
};

static enum status get_probed_ids(const struct object *client, void *parameters)
{
	struct probed_ids *p = memset(parameters, 0xff, sizeof *p);
	uint32_t *usable = p->ids, *excluded = p->excluded;
	for (int i = 0; i < gpu_count(); i++)
		*(suffers(gpu_at(i), "excluded") ? excluded++ : usable++) = gpu_id(gpu_at(i));
	return OK;
}

static enum status get_attached_ids(const struct object *client, void *parameters)
{
	struct id_list *p = memset(parameters, 0xff, sizeof *p);
	for (int i = 0, found = 0; i < gpu_count(); i++)
		if (is_attached(gpu_at(i)))
			p->ids[found++] = gpu_id(gpu_at(i));
	return OK;
}

struct attach_ids {
	uint32_t ids[MAX_IDS], failed;
};

// The module only checks the ids. The driver's library then attaches each GPU by opening
// its node.
static enum status attach_ids(const struct object *client, void *parameters)
{
	struct attach_ids *p = parameters;
	for (int i = 0; i < MAX_IDS && p->ids[i] != INVALID_ID && p->ids[i] != ALL_IDS; i++) {
		if (!gpu_with_id(p->ids[i])) {
			p->failed = p->ids[i];
			return INVALID_ARGUMENT;
		}
	}
	return OK;
}

static enum status accept(const struct object *client, void *parameters)
{
	return OK;
}

struct id_info {
	uint32_t id, flags, device_instance, subdevice_instance;
	char *name;
	uint32_t sli_status, board_id, gpu_instance;
	int32_t numa_node;
};

static enum status get_id_info(const struct object *client, void *parameters)
{
	enum { IN_USE = 1 };
	struct id_info *p = parameters;
	const struct gpu *gpu = gpu_with_id(p->id);
	if (!is_attached(gpu))
		return INVALID_ARGUMENT;
	*p = (struct id_info){.id = p->id, .flags = IN_USE, .device_instance = gpu->index, .name = p->name, .board_id = p->id, .gpu_instance = gpu->index, .numa_node = -1};
	return OK;
}

struct pci_address {
	uint32_t id, domain;
	uint16_t bus, slot;
};

static enum status get_pci_address(const struct object *client, void *parameters)
{
	struct pci_address *p = parameters;
	const struct gpu *gpu = gpu_with_id(p->id);
	if (!gpu)
		return INVALID_ARGUMENT;
	*p = (struct pci_address){p->id, gpu->domain, gpu->bus, gpu->slot};
	return OK;
}

// write_uuid takes a UUID with its prefix, and returns how many bytes it wrote.
uint32_t write_uuid(const char *uuid, uint32_t flags, uint8_t *out)
{
	enum { BINARY_SIZE = 16 };
	if (!(flags & UUID_BINARY))
		return sprintf((char *)out, "%s", uuid) + 1;
	const char *digits = strchr(uuid, '-');
	for (int i = 0; i < BINARY_SIZE; i++, digits += 2) {
		digits += *digits == '-';
		sscanf(digits, "%2hhx", &out[i]);
	}
	return BINARY_SIZE;
}

struct uuid_of_id {
	uint32_t id, flags;
	uint8_t uuid[256];
	uint32_t length;
};

static enum status get_uuid_of_id(const struct object *client, void *parameters)
{
	struct uuid_of_id *p = parameters;
	const struct gpu *gpu = gpu_with_id(p->id);
	if (!gpu)
		return OBJECT_NOT_FOUND;
	p->length = write_uuid(gpu->uuid, p->flags, p->uuid);
	return OK;
}

struct drain_state {
	uint32_t id, draining, flags;
};

static enum status query_drain_state(const struct object *client, void *parameters)
{
	struct drain_state *p = parameters;
	const struct gpu *gpu = gpu_with_id(p->id);
	if (!gpu)
		return INVALID_ARGUMENT;
	*p = (struct drain_state){.id = p->id, .draining = suffers(gpu, "drained")};
	return OK;
}

static enum status modify_drain_state(const struct object *client, void *parameters)
{
	struct drain_state *p = parameters;
	const struct gpu *gpu = gpu_with_id(p->id);
	if (!gpu)
		return INVALID_ARGUMENT;
	set_fault(gpu, "drained", p->draining);
	return OK;
}

static enum status get_fabric_status(const struct object *client, void *parameters)
{
	enum { NO_FABRIC_MANAGER_NEEDED = 1 };
	*(uint32_t *)parameters = NO_FABRIC_MANAGER_NEEDED;
	return OK;
}

const struct control client_controls[] = {
	{0x0101, sizeof(struct build_version), get_build_version},
	{0x0127, sizeof(struct peer_caps), get_peer_caps},
	{0x012b, sizeof(struct peer_caps), get_peer_caps}, // The same control, as driver 550 numbers it.
	{0x0136, sizeof(uint32_t), get_fabric_status},
	{0x0201, sizeof(struct id_list), get_attached_ids},
	{0x0202, sizeof(struct id_info), get_id_info},
	{0x0214, sizeof(struct probed_ids), get_probed_ids},
	{0x0215, sizeof(struct attach_ids), attach_ids},
	{0x0216, sizeof(struct id_list), accept}, // Detach: closing the node does the work.
	{0x021b, sizeof(struct pci_address), get_pci_address},
	{0x0275, sizeof(struct uuid_of_id), get_uuid_of_id},
	{0x0278, sizeof(struct drain_state), modify_drain_state},
	{0x0279, sizeof(struct drain_state), query_drain_state},
	{0x0289, sizeof(uint32_t), accept}, // Begin to attach: opening the node does the work.
	{0x0d02, sizeof(struct handle_info), get_handle_info},
	{0},
};
