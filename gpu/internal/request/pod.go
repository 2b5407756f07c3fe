package request

import (
	"cmp"
	"fmt"
	"path"
	"reflect"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Kubelet is the node's kubelet.
type Kubelet interface {
	Present() bool
	Allocations(podUID, container string) ([]Allocation, error)
}

// Allocation is one device plugin's answer for one container. A pod can forge its
// traces in a spec, but not kubelet's record of it.
type Allocation struct {
	Env    []string
	Mounts []specs.Mount
}

// DefaultTrustedNamespaces are where NVIDIA's own components usually run.
func DefaultTrustedNamespaces() []string {
	return []string{"kube-system", "gpu-operator", "nvidia-device-plugin"}
}

// Pod identifies a container of a pod. What the engine does not tell is empty.
type Pod struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	UID       string `json:"uid,omitempty"`
	Container string `json:"container,omitempty"`
	// pause is the container that only holds the pod's namespaces.
	pause bool
}

// Pod returns nil for a container that CRI did not create.
func (s *Spec) Pod() *Pod {
	const containerd, crio = "io.kubernetes.cri.", "io.kubernetes.cri-o.ContainerType"
	a := s.Annotations
	var pod Pod
	switch byContainerd, byCRIO := a[containerd+"container-type"], a[crio]; {
	case byContainerd != "" && byCRIO != "":
		// An engine overwrites its own annotations only. The others are the pod's, and
		// there is no telling which.
		return &Pod{}
	case byContainerd != "":
		pod = Pod{a[containerd+"sandbox-namespace"], a[containerd+"sandbox-name"], a[containerd+"sandbox-uid"], a[containerd+"container-name"], byContainerd == "sandbox"}
	case byCRIO != "":
		pod = Pod{a["io.kubernetes.pod.namespace"], a["io.kubernetes.pod.name"], a["io.kubernetes.pod.uid"], a["io.kubernetes.container.name"], byCRIO == "sandbox"}
	case !s.inKubeletsCgroup():
		return nil
	}
	// cri-dockerd sets no annotations, and early containerd 1.6 no UID.
	if pod.UID == "" {
		uid, container := s.ownerOfTerminationLog()
		pod.UID, pod.Container = uid, cmp.Or(pod.Container, container)
	}
	return &pod
}

func (s *Spec) inKubeletsCgroup() bool {
	return strings.Contains(s.Linux.CgroupsPath, "kubepods")
}

// ownerOfTerminationLog reads the path …/pods/<uid>/containers/<name>/<file>. A host
// path can imitate that, so the uid has to be the one in the cgroup's path.
func (s *Spec) ownerOfTerminationLog() (uid, container string) {
	cgroup := strings.ReplaceAll(s.Linux.CgroupsPath, "_", "-")
	for _, mount := range s.Mounts {
		parts := strings.Split(mount.Source, "/")
		if last := parts[max(0, len(parts)-5):]; len(last) == 5 && last[0] == "pods" && last[2] == "containers" && strings.Contains(cgroup, "pod"+last[1]) {
			return last[1], last[3]
		}
	}
	return "", ""
}

// trustsPod reports whether a pod's own spec may name devices. CAP_SYS_ADMIN is
// not enough: it opens no device.
func (p Policy) trustsPod(spec *Spec, pod *Pod) bool {
	return (spec.AllowsAllDevices() && !spec.HasUserNamespace()) || p.Trusts(pod.Namespace, pod.Name)
}

// AllocationSource is the Source of a pod's request.
const AllocationSource = "kubelet's allocation"

// readAllocation takes the devices from the nodes that a plugin put in the spec,
// or else from kubelet's record. The pod's own variables can only give them up.
func (r *Reading) readAllocation(spec *Spec, pod *Pod, kubelet Kubelet) error {
	env := environment(spec.Process.Env)
	var wished Request
	wishErr := wished.readExtras(env, items(env.get(imexVariable)))
	wished.MIGConfig, wished.MIGMonitor = env.get(migConfigVariable) != "", env.get(migMonitorVariable) != ""
	wishesExtras := wishErr != nil || !reflect.DeepEqual(wished.Extras, Extras{})

	req := &Request{Source: AllocationSource}
	req.Minors, req.CapabilityMinors = spec.AllowedNodes()
	if pod.UID != "" {
		// Nodes alone are enough to go by.
		allocations, err := kubelet.Allocations(pod.UID, pod.Container)
		if err != nil && (len(req.Minors) == 0 || wishesExtras) {
			return err
		}
		if err := req.addAllocations(allocations); err != nil {
			return err
		}
	}

	const remedy = "request it as a resource, or see the trusted_namespaces and trust_pod_env settings"
	ids, source := envDevices(env, nil)
	switch asked, err := devicesRequest(source, ids); {
	case err == nil && asks(ids) && !asked.All && len(asked.IDs) == 0:
		req = &Request{Source: source}
	case !req.All && len(req.IDs)+len(req.Minors) == 0:
		r.Denials = append(r.Denials, fmt.Sprintf("giving no GPU to a pod's container that has no allocation, whatever %s says: %s", source, remedy))
		return nil
	case err != nil || (asks(ids) && !slices.Equal(ids, []string{MountFolder}) && !req.covers(asked)):
		r.Denials = append(r.Denials, fmt.Sprintf("giving a pod's container its allocation, whatever %s says: for more, %s", source, remedy))
	}
	if wishesExtras && !reflect.DeepEqual(wished.Extras, req.Extras) {
		r.Denials = append(r.Denials, "ignoring the IMEX, MIG, GDS, MOFED, NVSwitch and GDRCopy variables that no device plugin set: see the trusted_namespaces and trust_pod_env settings")
	}
	r.Request = req
	return req.readNeeds(env)
}

// covers reports whether asked looks like the allocation's own list. It only decides
// what is logged.
func (r *Request) covers(asked *Request) bool {
	if len(r.Minors) > 0 {
		return !asked.All && len(asked.IDs) <= max(len(r.Minors), len(r.CapabilityMinors))
	}
	return r.All || (!asked.All && !slices.ContainsFunc(asked.IDs, func(id string) bool { return !slices.Contains(r.IDs, id) }))
}

func (r *Request) addAllocations(allocations []Allocation) error {
	var env environment
	var ids, channels []string
	for _, allocation := range allocations {
		env = append(env, allocation.Env...)
		listed, listedChannels := mountedLists(allocation.Mounts)
		if len(listed) == 0 {
			listed = items(environment(allocation.Env).get(DevicesVariable))
		}
		// A plugin that has used CDI says "void".
		if asks(listed) && !slices.Contains(listed, "none") {
			ids = append(ids, listed...)
		}
		channels = slices.Concat(channels, listedChannels, items(environment(allocation.Env).get(imexVariable)))
	}
	if len(r.Minors) == 0 {
		named, err := devicesRequest(AllocationSource, ids)
		if err != nil {
			return err
		}
		r.All, r.IDs = named.All, named.IDs
	} else if !slices.ContainsFunc(ids, func(id string) bool { return !strings.HasPrefix(id, "GPU-") && !strings.HasPrefix(id, "MIG-") }) {
		// kubelet repeats a plugin's answer at each restart, when its nodes may have
		// come to stand for other devices. The UUIDs tell.
		r.IDs = ids
	}
	return r.readExtras(env, slices.DeleteFunc(channels, func(channel string) bool { return channel == MountFolder }))
}

// AllowedNodes returns the minors of the GPUs and MIG capabilities that the spec
// has both a node and a rule of its own for. An ordinary pod can add neither.
func (s *Spec) AllowedNodes() (gpus, capabilities []uint32) {
	const gpuMajor, firstControlMinor = 195, 254
	for _, device := range s.Linux.Devices {
		allowed := slices.ContainsFunc(s.Linux.Resources.Devices, func(rule specs.LinuxDeviceCgroup) bool {
			return rule.Allow && rule.Type == "c" && rule.Major != nil && *rule.Major == device.Major && rule.Minor != nil && *rule.Minor == device.Minor
		})
		switch {
		case device.Type != "c" || !allowed:
		case device.Major == gpuMajor && device.Minor < firstControlMinor:
			gpus = append(gpus, uint32(device.Minor))
		case path.Dir(device.Path) == "/dev/nvidia-caps":
			capabilities = append(capabilities, uint32(device.Minor))
		}
	}
	return gpus, capabilities
}
