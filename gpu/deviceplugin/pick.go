package deviceplugin

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/device"
)

// pick returns the distinct devices behind the ids.
func (a allocator) pick(o *offer, resource string, ids []string) ([]unit, error) {
	known := o.byID(resource)
	var picked []unit
	for _, id := range ids {
		d, found := known[id]
		switch {
		case !found:
			return nil, fmt.Errorf("unknown device %.80q of %s: it has left the node, so delete the pod", id, resource)
		case !d.healthy:
			return nil, fmt.Errorf("%s is unhealthy (%s): delete the pod", id, cmp.Or(o.faults[d.gpu.UUID], o.faults[d.uuid()]))
		case d.replicas > 0 && len(ids) > 1 && a.config.OnePerContainer:
			return nil, fmt.Errorf("%s is time-sliced, so %d of it are no more than one: request 1", resource, len(ids))
		}
		if !slices.ContainsFunc(picked, func(other unit) bool { return other.uuid() == d.uuid() }) {
			picked = append(picked, d)
		}
	}
	if len(picked) == 0 {
		return nil, errors.New("the request names no device")
	}
	return picked, nil
}

func (a allocator) allocate(o *offer, resource string, ids []string) (*api.ContainerAllocateResponse, error) {
	units, err := a.pick(o, resource, ids)
	if err != nil {
		return nil, err
	}
	var devices []device.Device
	for _, u := range units {
		devices = append(devices, device.Device{GPU: u.gpu, MIG: u.mig})
	}
	return a.answer(o.inventory, devices)
}
