package containerd

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/cmd/internal/toolkit"
	"nvshim/internal/problem"
)

// HandlerName is the name of the handler that `nvshim install` adds.
const HandlerName = "nvidia"

// NamesToolkit reports whether the handler's BinaryName is NVIDIA's runtime.
func (h Handler) NamesToolkit() bool {
	return toolkit.IsRuntime(h.Text(BinaryName))
}

// RunsToolkit reports whether NVIDIA's toolkit decides which GPUs the handler's pods get. Our shim
// never runs NVIDIA's runtime, and both the shim and the wrapper remove NVIDIA's hook.
func (h Handler) RunsToolkit() bool {
	return !h.IsOurs() && (h.NamesToolkit() || hasToolkitHook(h.Text("base_runtime_spec")))
}

func hasToolkitHook(specFile string) bool {
	var spec struct{ Hooks specs.Hooks }
	content, _ := os.ReadFile(specFile)
	_ = json.Unmarshal(content, &spec)
	hooks := slices.Concat(spec.Hooks.Prestart, spec.Hooks.CreateRuntime) //nolint:staticcheck // NVIDIA's hook is a prestart hook.
	return slices.ContainsFunc(hooks, func(hook specs.Hook) bool { return filepath.Base(hook.Path) == toolkit.Hook })
}

// WaysToToolkit returns a problem for each handler that leads pods to NVIDIA's toolkit.
func (e Effective) WaysToToolkit() []problem.Problem {
	var ways []problem.Problem
	handlers := e.Handlers()
	for _, name := range slices.Sorted(maps.Keys(handlers)) {
		var way problem.Problem
		switch handler := handlers[name]; {
		case handler.RunsToolkit() && name == e.DefaultHandler():
			way = problem.Causef("the default handler %s runs NVIDIA's runtime, so a pod without a RuntimeClass can take any GPU", name)
		case handler.RunsToolkit():
			way = problem.Causef("the handler %s runs NVIDIA's runtime, so a pod can take any GPU through the handler %[1]s", name)
		case handler.NamesToolkit():
			way = problem.Causef("the handler %s names NVIDIA's runtime in BinaryName, which the shim skips, so something still writes NVIDIA's settings", name)
		default:
			continue
		}
		flag := "--replace-all"
		if name == HandlerName {
			flag = "--replace"
		}
		ways = append(ways, way.Remedyf("run nvshim install %s", flag))
	}
	return ways
}
