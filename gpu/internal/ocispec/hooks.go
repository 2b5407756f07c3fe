package ocispec

import (
	"path"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/hook/hookargs"
)

// EditedThroughCDI reports whether the engine has applied a CDI file for GPUs, ours or
// NVIDIA's. It goes by that file's hooks. Recent files also set NVIDIA_VISIBLE_DEVICES to
// "void", but older ones leave an image's "all" in place.
func (s *Spec) EditedThroughCDI() bool {
	isNVIDIAs := func(h specs.Hook) bool {
		name := path.Base(h.Path)
		return name == "nvidia-cdi-hook" || name == "nvidia-ctk"
	}
	// The files of earlier releases have our hook at the stage createContainer.
	return slices.ContainsFunc(s.Hooks.CreateContainer, isNVIDIAs) ||
		slices.ContainsFunc(slices.Concat(s.Hooks.CreateRuntime, s.Hooks.CreateContainer), hookargs.IsOurs)
}

// ClaimedNodes returns the paths of the device nodes that DRA claims have added. Each claim's CDI
// file lists its own in its hook, and a pod cannot add a hook.
func (s *Spec) ClaimedNodes() []string {
	var paths []string
	for _, h := range s.Hooks.CreateRuntime {
		plan, _ := hookargs.PlanIn([]specs.Hook{h})
		paths = append(paths, plan.ClaimedNodes...)
	}
	return paths
}

// ImagePlan returns the plan of our prestart hook, and false if the spec has no such hook.
func (s *Spec) ImagePlan() (hookargs.Plan, bool) {
	return hookargs.PlanIn(s.Hooks.Prestart) //nolint:staticcheck // Prestart is deprecated, but every runtime runs it.
}

// IsLimitedByShim reports whether our shim has added a hook that limits the container's GPU memory.
func (s *Spec) IsLimitedByShim() bool {
	limits := func(h specs.Hook) bool { return hookargs.IsOurs(h) && h.Args[1] == hookargs.LimitVerb }
	return slices.ContainsFunc(s.Hooks.Prestart, limits) //nolint:staticcheck // Prestart is deprecated, but every runtime runs it.
}

// ToolkitHooks returns the hooks for which IsToolkitHook is true.
func (s *Spec) ToolkitHooks() []specs.Hook {
	all := slices.Concat(s.Hooks.Prestart, s.Hooks.CreateRuntime) //nolint:staticcheck // Clients still add prestart hooks.
	return slices.DeleteFunc(all, func(h specs.Hook) bool { return !IsToolkitHook(h) })
}

// IsToolkitHook reports whether a client has added the hook to call NVIDIA's toolkit. Our
// edits replace such a hook. Docker's has no arguments that matter: it tells the toolkit to
// read the container's environment.
func IsToolkitHook(h specs.Hook) bool {
	name := path.Base(h.Path)
	return name == "nvidia-container-runtime-hook" || name == "nvidia-container-toolkit" || CLIArguments(h) != nil
}

// CLIArguments returns the arguments of `nvidia-container-cli configure`, which ctr and nerdctl
// call through a wrapper. It returns nil for any other hook.
func CLIArguments(h specs.Hook) []string {
	program := slices.IndexFunc(h.Args, func(arg string) bool { return path.Base(arg) == "nvidia-container-cli" })
	command := slices.Index(h.Args, "configure")
	if program < 0 || command < program {
		return nil
	}
	return h.Args[command+1:]
}
