// Package request reads what a container asks for. It looks at the spec only,
// so a container that asks for nothing costs no access to the host.
package request

import (
	"fmt"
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
}

// Reading is what a spec comes to.
type Reading struct {
	// Request is nil if the container is to stay untouched.
	Request *Request
	// Denials say what the spec asked for in vain, and name the setting.
	Denials []string
}

// Mentions reports whether the spec could make a request under some policy.
func Mentions(spec *Spec) bool {
	if editedThroughCDI(spec.Hooks) {
		return false
	}
	env := environment(spec.Process.Env)
	ids, _ := envDevices(env, nil)
	mounted, _ := mountedLists(spec.Mounts)
	return asks(ids) || asks(mounted) || len(env.withPrefix(swarmPrefix)) > 0
}

// Read returns the container's request. Of the places that can name devices, the
// first that does counts alone.
func Read(spec *Spec, policy Policy) (Reading, error) {
	var reading Reading
	if !Mentions(spec) {
		return reading, nil
	}
	env := environment(spec.Process.Env)
	envTrusted := !policy.IgnoreUnprivilegedEnv || spec.hasSysAdmin()
	const envRefused = "ignoring %s because the container lacks CAP_SYS_ADMIN and the accept_env_when_unprivileged setting is false"

	ids, channels := mountedLists(spec.Mounts)
	source := "the mounts under " + MountFolder
	if !policy.AcceptVolumeMounts && len(ids)+len(channels) > 0 {
		reading.deny("ignoring %s because the accept_volume_mounts setting is false", source)
		ids, channels = nil, nil
	}
	if len(ids) == 0 {
		if ids, source = envDevices(env, policy.SwarmVariables); asks(ids) && !envTrusted {
			reading.deny(envRefused, source)
			return reading, nil
		}
	}
	if !asks(ids) {
		return reading, nil
	}
	if len(channels) == 0 {
		if channels = items(env.get(imexVariable)); len(channels) > 0 && !envTrusted {
			reading.deny(envRefused, imexVariable)
			channels = nil
		}
	}

	req, err := devicesRequest(source, ids)
	if err != nil {
		return Reading{}, err
	}
	if err := req.readExtras(env, channels); err != nil {
		return Reading{}, err
	}
	if err := req.readMIGManagement(env, spec.hasSysAdmin()); err != nil {
		return Reading{}, err
	}
	if err := req.readNeeds(env); err != nil {
		return Reading{}, err
	}
	reading.Request = req
	return reading, nil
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
		id = withoutKind(id)
		if all := strings.EqualFold(id, "all"); all || strings.EqualFold(id, "none") {
			return &Request{Source: source, All: all}, nil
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

// editedThroughCDI recognises NVIDIA's CDI edits by their hooks. Recent ones
// also set the variable to "void", but older ones leave an image's "all" in
// place, and honouring that would widen what the engine granted.
func editedThroughCDI(hooks specs.Hooks) bool {
	return slices.ContainsFunc(hooks.CreateContainer, func(hook specs.Hook) bool {
		name := path.Base(hook.Path)
		return name == "nvidia-cdi-hook" || name == "nvidia-ctk"
	})
}
