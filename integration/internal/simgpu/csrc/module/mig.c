// The controls that describe MIG. They follow ctrl2080gpu.h, ctrlc637.h and ctrlc638.h,
// which call a GPU instance a partition and a compute instance an execution partition.
// Each slice is a GPU instance with one compute instance, whose id is 0.
#include <stdlib.h>
#include <string.h>

#include "module.h"

bool find_slice(const struct gpu *gpu, int gpu_instance, struct slice *slice)
{
	struct slice slices[MAX_SLICES];
	for (int i = read_slices(gpu, slices) - 1; i >= 0; i--) {
		*slice = slices[i];
		if ((int)slice->gpu_instance == gpu_instance)
			return true;
	}
	return false;
}

enum { MULTIPROCESSORS_PER_SLICE = 14, VEIDS_PER_SLICE = 9, MEDIA_FLAG = 1 << 30 };

// The profiles are an A100's. compute_code and memory_code are the module's codes for the
// profile's share of the compute units and of the memory.
static const struct profile {
	unsigned size;
	const char *variant;
	uint32_t compute_code, memory_code;
} profiles[] = {{7, "", 0, 0}, {4, "", 1, 1}, {3, "", 2, 1}, {2, "", 3, 2}, {1, "", 5, 3}, {1, "+me", 5, 3}};

#define PROFILES (sizeof profiles / sizeof *profiles)

static const struct profile *profile_of(const struct slice *slice)
{
	for (const struct profile *p = profiles; p < profiles + PROFILES; p++)
		if (p->size == slice->size && !strcmp(p->variant, slice->variant))
			return p;
	return NULL;
}

static uint32_t flags_of(const struct profile *profile)
{
	return profile->memory_code | profile->compute_code << 2 | (*profile->variant ? MEDIA_FLAG : 0);
}

static uint64_t memory_of(const struct profile *profile, const struct gpu *gpu)
{
	return (uint64_t)gpu->memory_mib << 20 >> profile->memory_code;
}

struct engines {
	uint32_t copy, encoder, decoder, jpeg, optical_flow;
};

static struct engines engines_of(const struct profile *profile)
{
	uint32_t media = *profile->variant != 0;
	return (struct engines){.copy = profile->size, .decoder = media, .jpeg = media, .optical_flow = media};
}

struct profile_list {
	uint32_t count;
	struct profile_entry {
		uint32_t flags, graphics_engines, gfx_engines, clusters, virtual_clusters, gfx_clusters, veids, multiprocessors;
		struct engines engines;
		uint64_t memory;
	} entries[20];
};

static enum status list_profiles(const struct object *object, void *parameters)
{
	struct profile_list *list = memset(parameters, 0, sizeof *list);
	for (const struct profile *p = profiles; p < profiles + PROFILES; p++)
		list->entries[list->count++] = (struct profile_entry){
			.flags = flags_of(p), .graphics_engines = p->size, .clusters = p->size, .virtual_clusters = p->size,
			.veids = p->size * VEIDS_PER_SLICE, .multiprocessors = p->size * MULTIPROCESSORS_PER_SLICE,
			.engines = engines_of(p), .memory = memory_of(p, object->gpu),
		};
	return OK;
}

struct span {
	uint64_t first, last;
};

struct capacity {
	// code is a GPU instance's flags, or a compute instance's size.
	uint32_t code, free;
	struct span free_spans[8];
	uint32_t free_span_count, total;
	struct span spans[8];
	uint32_t span_count;
};

// The simulated module cannot create instances, so it reports no free capacity.
static enum status get_capacity(const struct object *object, void *parameters)
{
	struct capacity *c = parameters;
	for (const struct profile *p = profiles; p < profiles + PROFILES; p++) {
		if (flags_of(p) != c->code)
			continue;
		*c = (struct capacity){.code = c->code, .total = MAX_SLICES / p->size, .span_count = MAX_SLICES / p->size};
		for (uint64_t i = 0, width = 8 >> p->memory_code; i < c->span_count; i++)
			c->spans[i] = (struct span){i * width, (i + 1) * width - 1};
		return OK;
	}
	return INVALID_ARGUMENT;
}

struct instance_ids {
	uint32_t ids[9], count;
};

static enum status list_gpu_instances(const struct object *object, void *parameters)
{
	struct instance_ids *p = memset(parameters, 0, sizeof *p);
	struct slice slices[MAX_SLICES];
	for (int i = 0, count = read_slices(object->gpu, slices); i < count; i++)
		p->ids[p->count++] = slices[i].gpu_instance;
	return OK;
}

struct gpu_instance_info {
	uint32_t id, flags, graphics_engines, veids, multiprocessors;
	struct engines engines;
	uint32_t clusters, virtual_clusters, gfx_clusters;
	uint32_t clusters_per_engine[8], virtual_clusters_per_engine[8], gfx_clusters_per_engine[8], veids_per_engine[8];
	uint64_t memory, first_span, last_span;
	uint8_t valid, failed;
	uint64_t valid_compute_spans;
};

// The parameters are eight gpu_instance_info entries, a count, and a flag that asks for all
// instances. In driver 550, each entry has one more 64-bit word, so the offsets depend on
// the module's version.
static enum status describe_gpu_instances(const struct object *object, void *parameters)
{
	size_t stride = sizeof(struct gpu_instance_info) + (atoi(module_version()) >= 550 ? sizeof(uint64_t) : 0);
	struct { uint32_t count; uint8_t all; } *tail = parameters + 8 * stride;
	struct slice slices[MAX_SLICES];
	tail->count = 0;
	for (int i = 0, count = read_slices(object->gpu, slices); i < count; i++) {
		const struct profile *p = profile_of(&slices[i]);
		if (!p)
			return unsupported("MIG profile of the size", slices[i].size);
		if (tail->all || (int)slices[i].gpu_instance == subscribed_instance(object))
			*(struct gpu_instance_info *)(parameters + tail->count++ * stride) = (struct gpu_instance_info){
				.id = slices[i].gpu_instance, .flags = flags_of(p), .graphics_engines = p->size, .veids = p->size * VEIDS_PER_SLICE,
				.multiprocessors = p->size * MULTIPROCESSORS_PER_SLICE, .engines = engines_of(p), .clusters = p->size,
				.virtual_clusters = p->size, .memory = memory_of(p, object->gpu), .valid = true,
				.first_span = slices[i].start, .last_span = slices[i].start + slices[i].width - 1,
			};
	}
	return OK;
}

// The module uses the same size codes for compute instances as for GPU instances.
struct compute_profile_list {
	uint32_t count;
	struct compute_profile {
		uint8_t code;
		uint32_t gfx_clusters, clusters, veids, multiprocessors;
	} entries[6];
};

static enum status list_compute_profiles(const struct object *object, void *parameters)
{
	struct compute_profile_list *list = memset(parameters, 0, sizeof *list);
	for (const struct profile *p = profiles; p < profiles + PROFILES; p++)
		if (!*p->variant)
			list->entries[list->count++] = (struct compute_profile){p->compute_code, 0, p->size, p->size * VEIDS_PER_SLICE, p->size * MULTIPROCESSORS_PER_SLICE};
	return OK;
}

// The GPU instance is full, and the simulated module knows only the compute instance that
// fills it.
static enum status get_compute_capacity(const struct object *object, void *parameters)
{
	struct capacity *c = parameters;
	struct slice slice;
	const struct profile *p = find_slice(object->gpu, object->gpu_instance, &slice) ? profile_of(&slice) : NULL;
	if (!p || p->compute_code != c->code)
		return NOT_SUPPORTED;
	*c = (struct capacity){.code = c->code, .total = 1, .span_count = 1, .spans = {{0, p->size - 1}}};
	return OK;
}

struct compute_instance_list {
	uint32_t count, ids[8];
	struct compute_instance_info {
		uint32_t clusters, gfx_clusters, veids;
		struct engines engines;
		uint32_t shared_engines, first_veid, multiprocessors, first_span, code;
	} entries[8];
};

static enum status describe_compute_instances(const struct object *object, void *parameters)
{
	struct slice slice;
	const struct profile *p = find_slice(object->gpu, object->gpu_instance, &slice) ? profile_of(&slice) : NULL;
	if (!p)
		return INVALID_STATE;
	struct compute_instance_list *list = memset(parameters, 0, sizeof *list);
	list->entries[list->count++] = (struct compute_instance_info){
		.clusters = p->size, .veids = p->size * VEIDS_PER_SLICE, .engines = engines_of(p),
		.multiprocessors = p->size * MULTIPROCESSORS_PER_SLICE, .code = p->compute_code,
	};
	return OK;
}

struct instance_uuid {
	uint8_t binary[16];
	char text[41];
};

static enum status get_instance_uuid(const struct object *object, void *parameters)
{
	struct instance_uuid *p = parameters;
	struct slice slice;
	if (!find_slice(object->gpu, object->gpu_instance, &slice))
		return INVALID_STATE;
	write_uuid(slice.uuid, UUID_BINARY, p->binary);
	write_uuid(slice.uuid, 0, (uint8_t *)p->text);
	return OK;
}

struct compute_instance_ids {
	uint32_t count, ids[8];
	char uuids[8][41];
};

static enum status list_compute_instances(const struct object *object, void *parameters)
{
	struct slice slice;
	if (!find_slice(object->gpu, object->gpu_instance, &slice))
		return INVALID_STATE;
	struct compute_instance_ids *p = memset(parameters, 0, sizeof *p);
	p->count = 1;
	write_uuid(slice.uuid, 0, (uint8_t *)p->uuids[0]);
	return OK;
}

const struct control mig_controls[] = {
	{0x20800175, 8 * sizeof(struct gpu_instance_info), describe_gpu_instances},
	{0x20800181, sizeof(struct capacity), get_capacity},
	{0x20800185, sizeof(struct profile_list), list_profiles},
	{0x2080018b, sizeof(struct instance_ids), list_gpu_instances},
	{0x208001a2, sizeof(struct compute_profile_list), list_compute_profiles},
	{0xc6370103, sizeof(struct compute_instance_list), describe_compute_instances},
	{0xc6370104, sizeof(struct compute_instance_ids), list_compute_instances},
	{0xc63701a9, sizeof(struct capacity), get_compute_capacity},
	{0xc6380101, sizeof(struct instance_uuid), get_instance_uuid},
	{0},
};
