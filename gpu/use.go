package gpu

import (
	"slices"

	"nvshim/gpu/internal/hook/hookargs"
)

// Use says what a container has taken from this runtime, and so what it needs to start again.
type Use struct {
	// Pod is nil outside Kubernetes.
	Pod *Pod
	// Sandbox is the id of the pod's sandbox, or empty if the engine does not tell it.
	Sandbox string
	// Edited is set if the shim or the wrapper has given the container GPUs or the driver.
	Edited bool
	// CDI is set if the engine has applied our CDI file to the container.
	CDI bool
	// HasGPUs is set if the spec names a GPU's node, whoever added it.
	HasGPUs bool
	// Hooks are the programs of all the spec's hooks that run before the container starts.
	Hooks []string
}

// UseOf reads a bundle. It needs neither the settings nor the driver.
func UseOf(dir string) (Use, error) {
	b, err := readBundle(dir)
	if err != nil {
		return Use{}, err
	}
	hooks, annotations := b.spec.Hooks, b.spec.Annotations
	// The CDI files of earlier releases have our hook at the stage createContainer.
	fromCDI := slices.Concat(hooks.CreateRuntime, hooks.CreateContainer)
	nodes, _ := b.spec.GPUNodes()
	use := Use{CDI: slices.ContainsFunc(fromCDI, hookargs.IsOurs), HasGPUs: len(nodes) > 0}
	_, use.Edited = b.spec.ImagePlan()
	if use.Pod, _ = b.spec.Pod(); use.Pod != nil {
		use.Sandbox = annotations["io.kubernetes.cri.sandbox-id"]
		if annotations["io.kubernetes.cri.container-type"] == "" {
			use.Sandbox = annotations["io.kubernetes.cri-o.SandboxID"]
		}
	}
	for _, hook := range slices.Concat(hooks.Prestart, fromCDI) { //nolint:staticcheck // Our own hook is a prestart hook.
		use.Hooks = append(use.Hooks, hook.Path)
	}
	return use, nil
}
