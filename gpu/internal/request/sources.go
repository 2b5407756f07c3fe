package request

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/parser"

	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

const (
	// MountFolder holds the mounts of /dev/null whose destinations name GPUs.
	MountFolder = "/var/run/nvidia-container-devices"

	annotationPrefix = "cdi.k8s.io/"
	// swarmPrefix begins the variables in which Docker Swarm assigns resources.
	swarmPrefix = "DOCKER_RESOURCE_"
)

// Sources holds what each part of a spec says about devices.
type Sources struct {
	// Hook is the request of `ctr run --gpus` or `nerdctl run --gpus`, or nil.
	Hook *Request
	// Annotations holds the CDI names that the engine was meant to apply.
	Annotations List
	Mounts      List
	// Variable is DevicesVariable, or what takes its place.
	Variable List
}

// Read reads every source. If one of the swarmVariables is set, they replace DevicesVariable.
func Read(spec *ocispec.Spec, swarmVariables []string) (Sources, error) {
	hook, err := hookRequest(spec)
	return Sources{
		Hook:        hook,
		Annotations: annotatedList(spec.Annotations),
		Mounts:      mountedList(spec.Mounts),
		Variable:    variableList(spec.Process.Env, swarmVariables),
	}, err
}

// Mentions reports whether the spec could ask for something under some settings.
func Mentions(spec *ocispec.Spec) bool {
	sources, err := Read(spec, nil)
	return err != nil || sources.Asks() || len(spec.Process.Env.WithPrefix(swarmPrefix)) > 0
}

// Asks reports whether any source asks for anything.
func (s Sources) Asks() bool {
	return s.Hook != nil || s.Annotations.Asks() || s.Mounts.Asks() || s.Variable.Asks()
}

func variableList(env ocispec.Env, swarmVariables []string) List {
	var assigned, ids []string
	for _, variable := range swarmVariables {
		if value, set := env.Lookup(variable); set {
			assigned, ids = append(assigned, variable), append(ids, items(value)...)
		}
	}
	list := List{Channels: items(env.Get(IMEXVariable))}
	value, set := env.Lookup(DevicesVariable)
	switch {
	case len(assigned) > 0:
		list.Source, list.IDs = strings.Join(assigned, " and "), ids
	case set:
		list.Source, list.IDs = DevicesVariable, items(value)
	case isLegacyImage(env):
		list.Source, list.IDs = "the image's "+legacyVariable, []string{"all"}
	}
	return list
}

func annotatedList(annotations map[string]string) List {
	var list List
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		if !strings.HasPrefix(key, annotationPrefix) {
			continue
		}
		for _, id := range items(annotations[key]) {
			if class, _ := nvidiaName(id); class != "" {
				list.Source, list.IDs = "the annotations "+annotationPrefix+"*", append(list.IDs, id)
			}
		}
	}
	return list
}

func mountedList(mounts []specs.Mount) List {
	var list List
	for _, mount := range mounts {
		name, found := strings.CutPrefix(path.Clean(mount.Destination), MountFolder+"/")
		// A pod can choose any destination, but it needs a hostPath volume for this source.
		if !found || path.Clean(mount.Source) != "/dev/null" {
			continue
		}
		list.Source = "the mounts under " + MountFolder
		if channel, found := strings.CutPrefix(name, "imex/"); found {
			list.Channels = append(list.Channels, channel)
			continue
		}
		// A CDI name is written as cdi/<vendor>/<class>/<name> or cdi/<vendor>/<class>=<name>.
		if qualified, found := strings.CutPrefix(name, "cdi/"); found {
			name = qualified
			if parts := strings.SplitN(qualified, "/", 3); len(parts) == 3 {
				name = parser.QualifiedName(parts[0], parts[1], parts[2])
			}
		}
		list.IDs = append(list.IDs, name)
	}
	return list
}

// hookRequest reads the hooks that call nvidia-container-cli. It returns nil if there is none.
func hookRequest(spec *ocispec.Spec) (*Request, error) {
	var args []string
	for _, h := range spec.ToolkitHooks() {
		args = append(args, ocispec.CLIArguments(h)...)
	}
	if args == nil {
		return nil, nil
	}
	list := List{Source: "--gpus"}
	var capabilities []string
	var requirements []Requirement
	for _, arg := range args {
		switch flag, value, _ := strings.Cut(arg, "="); flag {
		case "--device":
			list.IDs = append(list.IDs, items(value)...)
		case "--compute", "--utility", "--video", "--graphics", "--display", "--ngx", "--compat32":
			capabilities = append(capabilities, flag[2:])
		case "--require":
			requirements = append(requirements, Requirement{Variable: flag, Expression: value})
		case "--pid", "--ldconfig", "--no-cgroups", "{{rootfs}}":
		default:
			// An absolute path is the container's root.
			if !path.IsAbs(arg) {
				return nil, problem.Invalidf("the hook that calls nvidia-container-cli has the unknown argument %.80q", arg).
					Remedyf("request GPUs with %s instead", DevicesVariable)
			}
		}
	}
	r, err := New(list, nil, spec.Process.Env)
	if err != nil {
		return nil, err
	}
	r.Capabilities, r.Requirements = strings.Join(capabilities, ","), append(r.Requirements, requirements...)
	return r, nil
}
