package deviceplugin

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/internal/fileid"
	"nvshim/internal/problem"
)

// kubelet knows a device only by its resource name and id. After a change of the config or of the
// MIG mode, it therefore takes a device for free although a pod holds it under an old name or id.
// The plugin withholds such a device by reporting its new units as unhealthy.
//
// The old id is not listed. If it were listed as healthy, kubelet would give it to the next waiting
// pod as soon as its holder ends. The holder does not need it: a restarted kubelet admits a running
// container without a look at its devices (devicesToAllocate in kubelet's devicemanager).

// pruneInterval is the time between two questions to kubelet while a device is withheld.
const pruneInterval = 5 * time.Second

// heldIDs is a set of ids that pods hold.
type heldIDs map[kubelet.Unit]bool

// heldUnderOldIDs returns a reason for each UUID that overlaps a device that is held under an id
// that the offer lacks. A GPU overlaps its MIG devices, but these do not overlap each other.
func (o *offer) heldUnderOldIDs(held heldIDs) map[string]string {
	old := maps.Clone(held)
	for resource, units := range o.resources {
		for _, u := range units {
			delete(old, kubelet.Unit{Resource: resource, ID: u.id})
		}
	}
	// Of several ids of one device, the first in order is named, so that the log stays quiet.
	first := map[string]string{}
	for h := range old {
		uuid, _, _ := strings.Cut(h.ID, replicaSeparator)
		text := h.ID + " as " + h.Resource
		if first[uuid] == "" || text < first[uuid] {
			first[uuid] = text
		}
	}
	reasons := map[string]string{}
	for _, d := range device.All(o.GPUs) {
		if first[d.UUID()] == "" {
			continue
		}
		reason := "a pod still holds " + first[d.UUID()]
		reasons[d.UUID()], reasons[d.GPU.UUID] = reason, reason
		if d.MIG == nil {
			for _, mig := range d.GPU.MIG {
				reasons[mig.UUID] = reason
			}
		}
	}
	return reasons
}

// withhold completes a new offer. A unit that a pod holds under its current id stays healthy, because
// kubelet does not take it for free, and would report its health in that pod's status.
func (o *offer) withhold(held heldIDs) {
	reasons := o.heldUnderOldIDs(held)
	o.withheld = map[string]string{}
	for _, resource := range slices.Sorted(maps.Keys(o.resources)) {
		for i, u := range o.resources[resource] {
			reason := reasons[u.UUID()]
			if reason == "" {
				continue
			}
			if o.withheld[u.UUID()] == "" {
				o.withheld[u.UUID()] = reason
				o.warn("%s takes no new pod while %s", u.UUID(), reason)
			}
			if !held[kubelet.Unit{Resource: resource, ID: u.id}] {
				o.resources[resource][i].healthy = false
			}
		}
	}
}

// checkNotHeld is the last check before an allocation. The offer may have been made before kubelet
// recorded an allocation under the old ids, but kubelet records each one before it begins the next.
func (o *offer) checkNotHeld(held heldIDs, resource string, ids []string) error {
	reasons, known := o.heldUnderOldIDs(held), o.byID(resource)
	for _, id := range ids {
		u, found := known[id]
		if !found || reasons[u.UUID()] == "" {
			continue
		}
		// kubelet passes on a replica as soon as its pod ends. The device gets no more sharers
		// by that, whereas a refusal would fail the new pod.
		if u.replicas > 0 && held[kubelet.Unit{Resource: resource, ID: id}] {
			continue
		}
		return problem.Causef("%s is not free, because %s", id, reasons[u.UUID()]).Remedyf("delete the new pod, and create it again")
	}
	return nil
}

// checkpoint follows the ids in kubelet's checkpoint. Unlike the pod-resources API, that file has the
// ids of init containers, and can be read while kubelet is down.
type checkpoint struct {
	dir kubelet.Dir
	// file identifies the checkpoint that held and err are from.
	file fileid.ID
	held heldIDs
	err  error

	// asked is the time of the last question to kubelet, and unconfirmed holds the ids that were
	// in the checkpoint but not in its answer.
	asked       time.Time
	unconfirmed heldIDs
}

// refresh reads the checkpoint if kubelet has replaced it, and reports whether anything has changed.
func (c *checkpoint) refresh() bool {
	file := fileid.Of(filepath.Join(string(c.dir), kubelet.CheckpointName))
	if file == c.file && c.err == nil {
		return false
	}
	held, err := c.dir.HeldUnits()
	changed := !maps.Equal(held, c.held) || fmt.Sprint(err) != fmt.Sprint(c.err)
	c.file, c.held, c.err = file, held, err
	return changed
}

// prune makes kubelet forget the devices of finished pods, which it otherwise does only at its next
// allocation. It does so in memory when it is asked for its pods' resources, and writes the checkpoint
// when it receives a list of devices. prune reports whether such a list is worth sending now.
func (c *checkpoint) prune(podResourcesSocket string) (resend bool, err error) {
	c.asked = time.Now()
	pods, err := listPodResources(podResourcesSocket)
	if err != nil {
		return false, problem.Causef("cannot ask kubelet whether the pods that hold withheld devices have ended (%w)", err).
			Remedyf("start kubelet, or correct --pod-resources-socket")
	}
	unconfirmed := maps.Clone(c.held)
	for _, pod := range pods {
		for _, container := range pod.GetContainers() {
			for _, devices := range container.GetDevices() {
				for _, id := range devices.GetDeviceIds() {
					delete(unconfirmed, kubelet.Unit{Resource: devices.GetResourceName(), ID: id})
				}
			}
		}
	}
	// An init container's ids stay unconfirmed while its pod lives. For those, the list that
	// is repeated anyway has to do.
	resend = len(unconfirmed) > 0 && !maps.Equal(unconfirmed, c.unconfirmed)
	c.unconfirmed = unconfirmed
	return resend, nil
}

// awaitHolders keeps the checkpoint free of finished pods, for as long as a device is withheld.
func (p *plugin) awaitHolders(o *offer) {
	if len(o.withheld) == 0 {
		p.checkpoint.asked, p.checkpoint.unconfirmed = time.Time{}, nil
		p.warnings.SetError("holders", nil)
		return
	}
	if time.Since(p.checkpoint.asked) < pruneInterval {
		return
	}
	resend, err := p.checkpoint.prune(p.config.PodResourcesSocket)
	p.warnings.SetError("holders", err)
	if resend {
		for _, s := range p.servers {
			s.repeatList()
		}
	}
}
