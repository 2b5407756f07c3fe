// Xid events. There is one event set, which returns the Xids that were raised after the set
// was created.
#include <unistd.h>

#include "nvml.h"

enum { XID_EVENT = 8, POLL_STEP_MS = 20 };

static struct event_set {
	long offset;
	unsigned long long registered;
} events;

struct event {
	const struct device *device;
	unsigned long long type, data;
	unsigned gpu_instance, compute_instance;
};

int nvmlEventSetCreate(struct event_set **set)
{
	events = (struct event_set){.offset = xids_end()};
	*set = &events;
	return SUCCESS;
}

int nvmlEventSetFree(struct event_set *set)
{
	return SUCCESS;
}

int nvmlDeviceRegisterEvents(const struct device *device, unsigned long long types, struct event_set *set)
{
	CHECK(device);
	if (types & XID_EVENT)
		set->registered |= 1ULL << device->gpu->index;
	return SUCCESS;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned timeout_ms)
{
	for (unsigned waited = 0; waited <= timeout_ms; waited += POLL_STEP_MS) {
		for (struct xid xid; next_xid(&set->offset, &xid);) {
			if (set->registered >> xid.gpu & 1) {
				*event = (struct event){device_of(gpu_at(xid.gpu)), XID_EVENT, xid.number, xid.gpu_instance, xid.gpu_instance == NO_INSTANCE ? NO_INSTANCE : 0};
				return SUCCESS;
			}
		}
		usleep(POLL_STEP_MS * 1000);
	}
	return TIMEOUT;
}
