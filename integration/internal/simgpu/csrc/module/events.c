// Xids reach a client as events on a descriptor of its choice.
#include "module.h"

enum { MAX_SUBSCRIPTIONS = 256 };

// A subscription with a NULL gpu is unused.
static struct subscription {
	const struct gpu *gpu;
	int fd;
	uint32_t handle;
	long offset;
} subscriptions[MAX_SUBSCRIPTIONS];

#define EACH(s) for (struct subscription *s = subscriptions; s < subscriptions + MAX_SUBSCRIPTIONS; s++)

enum status subscribe(const struct object *source, uint32_t handle, const struct event_parameters *parameters)
{
	if (!source->gpu || (parameters->notifier & NOTIFIER_INDEX_MASK) != NOTIFIER_RC_ERROR)
		return unsupported("notifier", parameters->notifier);
	EACH(s) {
		if (!s->gpu) {
			*s = (struct subscription){.gpu = source->gpu, .fd = parameters->fd, .handle = handle, .offset = xids_end()};
			return OK;
		}
	}
	return INVALID_STATE;
}

void unsubscribe(int fd)
{
	EACH(s)
		if (s->fd == fd)
			s->gpu = NULL;
}

// peek finds a descriptor's next Xid. It sets after to the offset that follows the Xid.
static struct subscription *peek(int fd, struct xid *xid, long *after)
{
	EACH(s) {
		if (!s->gpu || s->fd != fd)
			continue;
		for (*after = s->offset; next_xid(after, xid); s->offset = *after)
			if (xid->gpu == s->gpu->index)
				return s;
	}
	return NULL;
}

bool has_event(int fd)
{
	struct xid xid;
	long after;
	return peek(fd, &xid, &after);
}

enum status take_event(int fd, struct event_request *request)
{
	// The event's second number names a GPU instance and a compute instance. For each,
	// the number after the last valid one means none.
	enum { GPU_INSTANCES = 15, COMPUTE_INSTANCES = 8, WHOLE_GPU = GPU_INSTANCES * GPU_INSTANCES + COMPUTE_INSTANCES };
	struct xid xid;
	long after;
	struct subscription *s = peek(fd, &xid, &after);
	if (!s)
		return OPERATING_SYSTEM;
	s->offset = after;
	*request->event = (struct event_data){
		.object = s->handle, .notifier = NOTIFIER_RC_ERROR, .info32 = xid.number,
		.info16 = xid.gpu_instance == NO_INSTANCE ? WHOLE_GPU : xid.gpu_instance * GPU_INSTANCES,
	};
	request->more = has_event(fd);
	return OK;
}
