package containerd

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"nvshim/cmd/internal/systemd"
)

// The cgroup drivers that containerd can report to kubelet.
const (
	Systemd  = "systemd"
	Cgroupfs = "cgroupfs"
)

// CgroupDriver returns the driver that containerd 2.x reports to kubelet, which kubelet adopts at
// its next start. containerd takes it from the first handler of its own type that has options,
// looking at the default handler and then at the others by name.
func (e Effective) CgroupDriver() string {
	handlers := e.Handlers()
	for _, name := range slices.Concat([]string{e.DefaultHandler()}, slices.Sorted(maps.Keys(handlers))) {
		handler := handlers[name]
		if !handler.HasRuncType() || !handler.HasOptions() {
			continue
		}
		if handler[SystemdCgroup] == "true" {
			return Systemd
		}
		return Cgroupfs
	}
	if systemd.IsRunning() {
		return Systemd
	}
	return Cgroupfs
}

// allowsUserNamespaces reports whether pods with a user namespace can run on the handler.
func (h Handler) allowsUserNamespaces(v Version) bool {
	asksAnyRuntime := v.AtLeast(2, 3, 4) || (v.AtLeast(2, 2, 7) && !v.AtLeast(2, 3))
	// containerd cannot pass the options of another type on when it asks for the runtime's features.
	return h.HasRuncType() || (h.Text("runtime_type") == RuntimeType && asksAnyRuntime && !h.HasOptions())
}

// SameForKubelet fails if containerd would tell kubelet something else about the node with one
// config than with the other. A new handler is no difference. containerd 1.x tells kubelet nothing.
func SameForKubelet(v Version, before, after Effective) error {
	if !v.AtLeast(2) {
		return nil
	}
	if before.CgroupDriver() != after.CgroupDriver() {
		return fmt.Errorf("the cgroup driver that containerd tells kubelet changes from %s to %s", before.CgroupDriver(), after.CgroupDriver())
	}
	old, now := before.Handlers(), after.Handlers()
	// Pods without a RuntimeClass name no handler.
	old[""], now[""] = old[before.DefaultHandler()], now[after.DefaultHandler()]
	for _, name := range slices.Sorted(maps.Keys(old)) {
		if old[name].allowsUserNamespaces(v) && !now[name].allowsUserNamespaces(v) {
			return fmt.Errorf("pods with a user namespace can no longer start on the handler %s", cmp.Or(name, after.DefaultHandler()))
		}
	}
	return nil
}
