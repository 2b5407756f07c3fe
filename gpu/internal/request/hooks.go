package request

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/hook/hookargs"
)

// editedThroughCDI recognises CDI edits, ours and NVIDIA's, by their hooks. Recent
// ones also set the variable to "void", but older ones leave an image's "all" in
// place, and honouring that would widen what the engine granted.
func editedThroughCDI(hooks specs.Hooks) bool {
	return slices.ContainsFunc(hooks.CreateContainer, func(h specs.Hook) bool {
		name := path.Base(h.Path)
		return name == "nvidia-cdi-hook" || name == "nvidia-ctk" || hookargs.IsOurs(h)
	})
}

// IsToolkitHook reports whether a hook is a client's call of NVIDIA's toolkit, which
// our edits replace. Docker's only says to heed the environment.
func IsToolkitHook(h specs.Hook) bool {
	name := path.Base(h.Path)
	return name == "nvidia-container-runtime-hook" || name == "nvidia-container-toolkit" || cliArguments(h) != nil
}

// cliArguments returns the arguments of nvidia-container-cli's configure command,
// which ctr and nerdctl call through a wrapper, or nil.
func cliArguments(h specs.Hook) []string {
	program := slices.IndexFunc(h.Args, func(arg string) bool { return path.Base(arg) == "nvidia-container-cli" })
	if command := slices.Index(h.Args, "configure"); program >= 0 && command > program {
		return h.Args[command+1:]
	}
	return nil
}

func (s *Spec) toolkitHooks() []specs.Hook {
	all := slices.Concat(s.Hooks.Prestart, s.Hooks.CreateRuntime) //nolint:staticcheck // Clients still add them.
	return slices.DeleteFunc(all, func(h specs.Hook) bool { return !IsToolkitHook(h) })
}

// cliRequest reads the calls of nvidia-container-cli, and returns nil if there is
// none. An image cannot add one, so it overrides the environment.
func (s *Spec) cliRequest() (*Request, error) {
	var args []string
	for _, h := range s.toolkitHooks() {
		args = append(args, cliArguments(h)...)
	}
	if args == nil {
		return nil, nil
	}
	var ids, capabilities []string
	var requirements []Requirement
	for _, arg := range args {
		switch flag, value, _ := strings.Cut(arg, "="); flag {
		case "--device":
			ids = append(ids, items(value)...)
		case "--compute", "--utility", "--video", "--graphics", "--display", "--ngx", "--compat32":
			capabilities = append(capabilities, flag[2:])
		case "--require":
			requirements = append(requirements, Requirement{Variable: flag, Expression: value})
		case "--pid", "--ldconfig", "--no-cgroups", "{{rootfs}}":
		default:
			if !path.IsAbs(arg) {
				return nil, fmt.Errorf("the hook that calls nvidia-container-cli has the unknown argument %.80q: request GPUs with %s instead", arg, DevicesVariable)
			}
		}
	}
	req, err := devicesRequest("--gpus", ids)
	if err == nil {
		err = req.readNeeds(s.Process.Env)
	}
	if err != nil {
		return nil, err
	}
	req.Capabilities, req.Requirements = strings.Join(capabilities, ","), append(req.Requirements, requirements...)
	return req, nil
}

// List spells the devices as a value of DevicesVariable.
func (r *Request) List() string {
	switch {
	case r.All:
		return "all"
	case len(r.IDs) == 0:
		return "none"
	default:
		return strings.Join(r.IDs, ",")
	}
}
