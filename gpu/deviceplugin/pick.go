package deviceplugin

import (
	"cmp"
	"errors"
	"slices"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/device"
	"nvshim/internal/problem"
)

// allocate checks the ids that kubelet has chosen for a container, and answers with the
// distinct devices behind them.
func (a allocator) allocate(o *offer, resource string, ids []string) (*api.ContainerAllocateResponse, error) {
	if len(ids) == 0 {
		return nil, errors.New("the request names no device")
	}
	known := o.byID(resource)
	var devices []device.Device
	var units []unit
	for _, id := range ids {
		u, found := known[id]
		switch {
		case !found:
			return nil, problem.Causef("unknown device %.80q of %s", id, resource).Remedyf("the device has left the node, so delete the pod")
		case !u.healthy:
			return nil, problem.Causef("%s is unhealthy (%s)", id, cmp.Or(o.WhyUnhealthy(u.Device), o.withheld[u.UUID()])).Remedyf("delete the pod")
		case u.memory > 0 && len(ids) > 1 && a.config.OnePerContainer:
			return nil, problem.Causef("failRequestsGreaterThanOne allows a container one replica of %s, not %d", resource, len(ids)).Remedyf("request 1")
		case u.replicas > 0 && len(ids) > 1 && a.config.OnePerContainer:
			return nil, problem.Causef("%s is time-sliced, so %d replicas give no larger share than one", resource, len(ids)).Remedyf("request 1")
		}
		units = append(units, u)
		if !slices.Contains(devices, u.Device) {
			devices = append(devices, u.Device)
		}
	}
	return a.answer(o.Inventory, devices, limitsOf(units))
}
