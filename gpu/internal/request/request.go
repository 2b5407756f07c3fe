// Package request reads what a container asks for, and may ask for. A container
// that mentions no GPU costs no access to the host.
package request

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

const (
	// DevicesVariable is the environment variable that names GPUs.
	DevicesVariable = "NVIDIA_VISIBLE_DEVICES"
	// MountFolder holds the mounts of /dev/null whose destinations name GPUs.
	MountFolder = "/var/run/nvidia-container-devices"

	// ManagementDevice is the value of DevicesVariable for those who watch the host's
	// GPUs. It adds to "all" the faulty GPUs and the MIG devices of the future.
	ManagementDevice = "management.nvidia.com/gpu=all"

	annotationPrefix = "cdi.k8s.io/"
	// swarmPrefix begins the variables in which Docker Swarm assigns resources.
	swarmPrefix = "DOCKER_RESOURCE_"

	// MaxItems bounds a list of devices or channels.
	MaxItems = 4096
)

// Request asks for the driver and for GPUs. The zero value asks for the
// driver alone.
type Request struct {
	// Source says, for messages, where the devices were named.
	Source string `json:"source"`
	All    bool   `json:"all,omitempty"`
	// IDs are as the container spelled them, less a CDI kind. They are empty if All
	// is set.
	IDs []string `json:"ids,omitempty"`
	// Management is set for ManagementDevice.
	Management bool `json:"management,omitempty"`
	// Minors and CapabilityMinors name GPUs and MIG devices by the nodes that the
	// spec has already. If there are IDs too, they must cover those.
	Minors           []uint32 `json:"minors,omitempty"`
	CapabilityMinors []uint32 `json:"capabilityMinors,omitempty"`
	// Capabilities is left unparsed, because only strict hosts refuse a bad one.
	Capabilities string        `json:"capabilities,omitempty"`
	Requirements []Requirement `json:"requirements,omitempty"`
	Memory       *MemoryLimits `json:"memory,omitempty"`
	Extras
}

// Policy says which parts of a spec may name devices. The zero value is NVIDIA's
// default.
type Policy struct {
	// IgnoreUnprivilegedEnv takes devices from the environment only if the
	// container has CAP_SYS_ADMIN.
	IgnoreUnprivilegedEnv bool
	AcceptVolumeMounts    bool
	// SwarmVariables replace DevicesVariable if one of them is set.
	SwarmVariables []string
	// TrustPodEnv lets every pod name devices, as a container outside Kubernetes can.
	TrustPodEnv bool
	// TrustedNamespaces hold the pods that can do so anyway. Nil means
	// DefaultTrustedNamespaces.
	TrustedNamespaces []string
	// TrustedPods are further pods that can, as "namespace/name". Both parts are patterns
	// for path.Match.
	TrustedPods []string
}

// Trusts reports whether the settings let the pod name devices. The default namespaces
// apply if TrustedNamespaces is nil.
func (p Policy) Trusts(namespace, name string) bool {
	namespaces := p.TrustedNamespaces
	if namespaces == nil {
		namespaces = DefaultTrustedNamespaces()
	}
	matches := func(pattern string) bool {
		matched, _ := path.Match(pattern, namespace+"/"+name)
		return matched
	}
	return p.TrustPodEnv || (namespace != "" && (slices.Contains(namespaces, namespace) || slices.ContainsFunc(p.TrustedPods, matches)))
}

// Reading is what a spec comes to.
type Reading struct {
	// Request is nil if the container is to stay untouched.
	Request *Request
	// Denials say what the spec asked for in vain, and name the setting.
	Denials []string
	// HasToolkitHook is set if the spec has a hook to remove, request or not.
	HasToolkitHook bool
	// FromHook is set if the request would be lost with that hook.
	FromHook bool
}

// Mentions reports whether the spec could make a request under some policy.
func Mentions(spec *Spec) bool {
	return len(spec.toolkitHooks()) > 0 || namesDevices(spec)
}

func namesDevices(spec *Spec) bool {
	if pod := spec.Pod(); editedThroughCDI(spec.Hooks) || (pod != nil && pod.pause) {
		return false
	}
	env := environment(spec.Process.Env)
	ids, _ := envDevices(env, nil)
	mounted, _ := mountedLists(spec.Mounts)
	return asks(ids) || asks(mounted) || asks(annotatedDevices(spec.Annotations)) || len(env.withPrefix(swarmPrefix)) > 0
}

// Read returns the container's request. Of the places that can name devices, the
// first that does counts alone.
func Read(spec *Spec, policy Policy, kubelet Kubelet) (reading Reading, err error) {
	reading.HasToolkitHook = len(spec.toolkitHooks()) > 0
	if reading.HasToolkitHook && !editedThroughCDI(spec.Hooks) {
		if reading.Request, err = spec.cliRequest(); err != nil || reading.Request != nil {
			reading.FromHook = true
			return reading, err
		}
	}
	if !namesDevices(spec) {
		return reading, nil
	}

	pod := spec.Pod()
	if pod != nil && !spec.inKubeletsCgroup() && !kubelet.Present() {
		pod = nil
	}
	if pod == nil || policy.trustsPod(spec, pod) {
		own := reading
		if err := own.readOwnWord(spec, policy); err != nil {
			return Reading{}, err
		}
		// A pod whose word does not count after all still has its allocation.
		refused := len(own.Denials) > 0 && (own.Request == nil || slices.Equal(own.Request.IDs, []string{MountFolder}))
		if pod == nil || !refused {
			return own, nil
		}
		if err := reading.readAllocation(spec, pod, kubelet); err != nil || reading.Request != nil {
			return reading, err
		}
		own.Request = nil
		return own, nil
	}
	if err := reading.readAllocation(spec, pod, kubelet); err != nil {
		return Reading{}, err
	}
	return reading, nil
}

// readOwnWord takes the devices from the container's mounts or environment.
func (r *Reading) readOwnWord(spec *Spec, policy Policy) error {
	env := environment(spec.Process.Env)
	envTrusted := !policy.IgnoreUnprivilegedEnv || spec.hasSysAdmin()
	const envRefused = "ignoring %s because the container lacks CAP_SYS_ADMIN and the accept_env_when_unprivileged setting is false"

	ids, channels := mountedLists(spec.Mounts)
	source := "the mounts under " + MountFolder
	if !policy.AcceptVolumeMounts && len(ids)+len(channels) > 0 {
		r.deny("ignoring %s because the accept_volume_mounts setting is false", source)
		ids, channels = nil, nil
	}
	// Podman takes annotations from the image, so they count for no more than variables.
	annotated := annotatedDevices(spec.Annotations)
	switch {
	case len(annotated) > 0 && envTrusted:
		ids, source = annotated, "the annotations "+annotationPrefix+"*"
	case len(ids) == 0:
		if ids, source = envDevices(env, policy.SwarmVariables); asks(ids) && !envTrusted {
			r.deny(envRefused, source)
			return nil
		}
	}
	if !asks(ids) {
		return nil
	}
	if len(channels) == 0 {
		if channels = items(env.get(imexVariable)); len(channels) > 0 && !envTrusted {
			r.deny(envRefused, imexVariable)
			channels = nil
		}
	}

	ids, variables, namedChannels := splitOtherKinds(ids)
	env, channels = append(slices.Clip(env), variables...), append(channels, namedChannels...)
	req, err := devicesRequest(source, ids)
	if err != nil {
		return err
	}
	if err := req.readExtras(env, channels); err != nil {
		return err
	}
	if err := req.readMIGManagement(env, spec.hasSysAdmin()); err != nil {
		return err
	}
	if err := req.readNeeds(env); err != nil {
		return err
	}
	r.Request = req
	return nil
}

func (r *Reading) deny(format, subject string) {
	r.Denials = append(r.Denials, fmt.Sprintf(format, subject))
}

// asks reports whether a device list calls for edits.
func asks(ids []string) bool {
	return len(ids) > 0 && !slices.ContainsFunc(ids, func(id string) bool { return strings.EqualFold(withoutKind(id), "void") })
}

func devicesRequest(source string, ids []string) (*Request, error) {
	if len(ids) > MaxItems {
		return nil, fmt.Errorf("%s names %d devices, over the limit of %d: name each device once", source, len(ids), MaxItems)
	}
	req := &Request{Source: source}
	for _, id := range ids {
		management := id == ManagementDevice
		id = withoutKind(id)
		if all := strings.EqualFold(id, "all"); all || strings.EqualFold(id, "none") {
			return &Request{Source: source, All: all, Management: management}, nil
		}
		req.IDs = append(req.IDs, id)
	}
	return req, nil
}

// withoutKind strips the kind from a CDI name of a GPU. NVIDIA's programs use
// several vendors, such as k8s.device-plugin.nvidia.com.
func withoutKind(id string) string {
	kind, name, _ := strings.Cut(id, "=")
	if name != "" && (kind == "nvidia.com/gpu" || strings.HasSuffix(kind, ".nvidia.com/gpu")) {
		return name
	}
	return id
}

// envDevices returns the device list in the environment, and its variable.
func envDevices(env environment, swarmVariables []string) (ids []string, source string) {
	var assigned []string
	for _, variable := range swarmVariables {
		if value, set := env.lookup(variable); set {
			assigned, ids = append(assigned, variable), append(ids, items(value)...)
		}
	}
	if len(assigned) > 0 {
		return ids, strings.Join(assigned, " and ")
	}
	value, set := env.lookup(DevicesVariable)
	if !set && isLegacyImage(env) {
		return []string{"all"}, "the image's " + legacyVariable
	}
	return items(value), DevicesVariable
}

// annotatedDevices returns NVIDIA's CDI names among the annotations, where the
// engine has not applied them.
func annotatedDevices(annotations map[string]string) []string {
	var ids []string
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		if strings.HasPrefix(key, annotationPrefix) {
			ids = append(ids, items(annotations[key])...)
		}
	}
	return slices.DeleteFunc(ids, func(id string) bool { return !strings.Contains(id, "nvidia.com/") })
}

// mountedLists returns the devices and IMEX channels that mounts name.
func mountedLists(mounts []specs.Mount) (ids, channels []string) {
	for _, mount := range mounts {
		name, found := strings.CutPrefix(path.Clean(mount.Destination), MountFolder+"/")
		// A pod can choose any destination, but needs a host path for this source.
		if !found || path.Clean(mount.Source) != "/dev/null" {
			continue
		}
		if channel, found := strings.CutPrefix(name, "imex/"); found {
			channels = append(channels, channel)
			continue
		}
		// cdi/<vendor>/<class>/<name> and cdi/<vendor>/<class>=<name>
		if qualified, found := strings.CutPrefix(name, "cdi/"); found {
			name = qualified
			if parts := strings.SplitN(qualified, "/", 3); len(parts) == 3 {
				name = parts[0] + "/" + parts[1] + "=" + parts[2]
			}
		}
		ids = append(ids, name)
	}
	return ids, channels
}
