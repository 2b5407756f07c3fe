// The controls on a GPU. The GPU's device object accepts the controls in the headers of
// ctrl0080/, and its subdevice object accepts those of ctrl2080/.
#include <string.h>
#include <time.h>

#include "module.h"

// get_zero serves the controls that return one 32-bit word and for which zero is the right
// answer: the GPU is not virtualised, and is not a Quadro, NVS or Titan.
static enum status get_zero(const struct object *object, void *parameters)
{
	*(uint32_t *)parameters = 0;
	return OK;
}

enum { PERSISTENT, NOT_PERSISTENT };

static enum status get_persistence(const struct object *object, void *parameters)
{
	*(uint32_t *)parameters = suffers(object->gpu, "not_persistent") ? NOT_PERSISTENT : PERSISTENT;
	return OK;
}

static enum status set_persistence(const struct object *object, void *parameters)
{
	set_fault(object->gpu, "not_persistent", *(uint32_t *)parameters == NOT_PERSISTENT);
	return OK;
}

struct name {
	uint32_t flags;
	char text[64];
};

static enum status get_name(const struct object *object, void *parameters)
{
	struct name *p = parameters;
	snprintf(p->text, sizeof p->text, "%s", object->gpu->name);
	return OK;
}

struct gid {
	uint32_t index, flags, length;
	uint8_t uuid[256];
};

static enum status get_uuid(const struct object *object, void *parameters)
{
	struct gid *p = parameters;
	p->length = write_uuid(object->gpu->uuid, p->flags, p->uuid);
	return OK;
}

struct architecture {
	uint32_t family, implementation, revision;
};

static enum status get_architecture(const struct object *object, void *parameters)
{
	enum { AMPERE = 0x170, HOPPER = 0x180 };
	*(struct architecture *)parameters = (struct architecture){.family = object->gpu->arch_major == 9 ? HOPPER : AMPERE};
	return OK;
}

static enum status get_gpu_info(const struct object *object, void *parameters)
{
	// TESLA is not in the published header. NVML asks for it to learn the brand.
	enum { TESLA = 0x11, GEMINI_BOARD = 0x22, BEHIND_NVSWITCH = 0x28, MIG_MODE = 0x2a, CMP_SKU = 0x3c, MIG_ENABLED = 1, MIG_DISABLED = 2 };
	struct info_list *p = parameters;
	struct slice slices[MAX_SLICES];
	for (uint32_t i = 0; i < p->count; i++) {
		switch (p->items[i].index) {
		case MIG_MODE:
			p->items[i].value = read_slices(object->gpu, slices) < 0 ? MIG_DISABLED : MIG_ENABLED;
			break;
		case TESLA:
			p->items[i].value = true;
			break;
		case GEMINI_BOARD:
		case BEHIND_NVSWITCH:
		case CMP_SKU:
			p->items[i].value = false;
			break;
		default:
			return unsupported("GPU info", p->items[i].index);
		}
	}
	return OK;
}

static enum status get_memory_info(const struct object *object, void *parameters)
{
	enum { RAM_SIZE = 0x07, TOTAL_RAM_SIZE = 0x08, HEAP_SIZE = 0x09, HEAP_FREE = 0x16, USED_MIB = 1024 };
	struct info_list *p = parameters;
	uint32_t total_kib = object->gpu->memory_mib << 10;
	for (uint32_t i = 0; i < p->count; i++) {
		switch (p->items[i].index) {
		case RAM_SIZE:
		case TOTAL_RAM_SIZE:
		case HEAP_SIZE:
			p->items[i].value = total_kib;
			break;
		case HEAP_FREE:
			p->items[i].value = total_kib - (USED_MIB << 10);
			break;
		default:
			return unsupported("memory info", p->items[i].index);
		}
	}
	return OK;
}

struct clock_samples {
	uint8_t cpu_clock, count;
	struct { uint64_t cpu, gpu; } samples[16];
};

// NVML gives no handle for a GPU whose clock it cannot read. The simulated GPU's clock
// reports the CPU's time.
static enum status sample_clocks(const struct object *object, void *parameters)
{
	struct clock_samples *p = parameters;
	struct timespec now;
	clock_gettime(CLOCK_REALTIME, &now);
	for (int i = 0; i < p->count && i < 16; i++) {
		p->samples[i].gpu = now.tv_sec * 1000000000ULL + now.tv_nsec;
		p->samples[i].cpu = p->samples[i].gpu / 1000;
	}
	return OK;
}

struct pci_ids {
	uint32_t device, subsystem, revision, extended_device;
};

static enum status get_pci_ids(const struct object *object, void *parameters)
{
	*(struct pci_ids *)parameters = (struct pci_ids){.device = DEVICE_A100 << 16 | VENDOR_NVIDIA, .subsystem = VENDOR_NVIDIA, .extended_device = DEVICE_A100};
	return OK;
}

// Allocating the event's object has already subscribed the client, so turning the notifier
// on needs no further work.
static enum status set_notification(const struct object *object, void *parameters)
{
	uint32_t notifier = *(uint32_t *)parameters;
	return notifier == NOTIFIER_RC_ERROR ? OK : unsupported("notifier", notifier);
}

enum { NVLINK_SUPPORTED = 0x01, NVLINK_P2P = 0x02, NVLINK_VALID = 0x1000, NVLINK_3_0 = 5, ALL_NVLINKS = (1 << NVLINKS) - 1 };

struct nvlink_caps {
	uint32_t caps;
	uint8_t lowest_version, highest_version, lowest_nci_version, highest_nci_version;
	uint32_t discovered_mask, enabled_mask;
};

static enum status get_nvlink_caps(const struct object *object, void *parameters)
{
	if (!nvlink_peer(object->gpu))
		return NOT_SUPPORTED;
	*(struct nvlink_caps *)parameters = (struct nvlink_caps){NVLINK_SUPPORTED | NVLINK_P2P, NVLINK_3_0, NVLINK_3_0, NVLINK_3_0, NVLINK_3_0, ALL_NVLINKS, ALL_NVLINKS};
	return OK;
}

struct nvlink_end {
	uint32_t id_flags, domain;
	uint16_t bus, slot, function;
	uint32_t pci_device;
	uint64_t type;
	uint8_t uuid[16];
};

struct nvlink {
	uint32_t caps;
	uint8_t phy_type, width;
	uint32_t state;
	uint8_t receive_status, transmit_status, lanes_reversed, version, nci_version, phy_version;
	uint32_t clocks[6];
	uint8_t reference_clock_type;
	uint32_t data_rate, reference_clock;
	uint8_t connected, loop_property, remote_link, local_link;
	uint64_t remote_sid, local_sid;
	uint32_t lane_detection;
	struct nvlink_end remote, local;
};

struct nvlink_status {
	uint32_t enabled_mask;
	uint8_t instantaneous;
	struct nvlink links[32];
};

static struct nvlink_end nvlink_end_at(const struct gpu *gpu)
{
	enum { BY_PCI_ADDRESS = 1, TYPE_GPU = 2 };
	return (struct nvlink_end){
		.id_flags = BY_PCI_ADDRESS, .domain = gpu->domain, .bus = gpu->bus, .slot = gpu->slot,
		.pci_device = DEVICE_A100 << 16 | VENDOR_NVIDIA, .type = TYPE_GPU,
	};
}

static enum status get_nvlink_status(const struct object *object, void *parameters)
{
	enum { ACTIVE = 3 };
	const struct gpu *peer = nvlink_peer(object->gpu);
	if (!peer)
		return NOT_SUPPORTED;
	struct nvlink_status *p = memset(parameters, 0, sizeof *p);
	p->enabled_mask = ALL_NVLINKS;
	for (int i = 0; i < NVLINKS; i++)
		p->links[i] = (struct nvlink){
			.caps = NVLINK_SUPPORTED | NVLINK_P2P | NVLINK_VALID, .state = ACTIVE, .version = NVLINK_3_0, .connected = true,
			.remote_link = i, .local_link = i, .remote = nvlink_end_at(peer), .local = nvlink_end_at(object->gpu),
		};
	return OK;
}

struct fabric {
	uint8_t state;
	uint32_t status;
};

// The state file holds one of the module's own states, which NVML passes on unchanged.
static enum status get_fabric(const struct object *object, void *parameters)
{
	enum { NO_FABRIC = 0 };
	int state = setting("fabric_state");
	*(struct fabric *)parameters = (struct fabric){.state = state < 0 ? NO_FABRIC : state, .status = OK};
	return OK;
}

const struct control gpu_controls[] = {
	{0x00800287, sizeof(uint32_t), set_persistence},
	{0x00800288, sizeof(uint32_t), get_persistence},
	{0x00800289, sizeof(uint32_t), get_zero}, // The virtualisation mode.
	{0x00800294, sizeof(uint32_t), get_zero}, // The brand's flags.
	{0x20800102, sizeof(struct info_list), get_gpu_info},
	{0x20800110, sizeof(struct name), get_name},
	{0x2080014a, sizeof(struct gid), get_uuid},
	{0x208001a3, sizeof(struct fabric), get_fabric},
	{0x20800301, sizeof(uint32_t), set_notification},
	{0x20800406, sizeof(struct clock_samples), sample_clocks},
	{0x20801303, sizeof(struct info_list), get_memory_info},
	{0x20801701, sizeof(struct architecture), get_architecture},
	{0x20801801, sizeof(struct pci_ids), get_pci_ids},
	{0x20803001, sizeof(struct nvlink_caps), get_nvlink_caps},
	{0x20803002, sizeof(struct nvlink_status), get_nvlink_status},
	{0},
};
