package edits

import (
	"fmt"
	"slices"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request/capability"
)

// planHook fills in what the hook needs to know of the host and the grant.
func (b *builder) planHook() {
	plan := &b.Image
	plan.DriverVersion, plan.Files, plan.FillFolder = b.driver.Version, b.driver.Files, b.driver.View == ""
	plan.CompatVeto = b.compatVeto()
	if plan.CoverParams = ocispec.OwnsMount(b.Spec.Mounts, "/proc", "proc"); plan.CoverParams {
		plan.MountLabel = b.Spec.Linux.MountLabel
	}
	if b.driver.HasGraphics() {
		var minors []int
		for _, gpu := range b.grant.GPUs {
			minors = append(minors, gpu.Minor)
		}
		plan.EGLMask = hookargs.EGLMask(minors)
	}
}

// compatVeto says why an image's forward-compatibility libraries cannot be used,
// whatever their version.
func (b *builder) compatVeto() string {
	switch {
	case b.Policy.NoCUDACompat:
		return "the cuda_compat setting is false"
	case !b.grant.Capabilities.Any(capability.Compute | capability.Video):
		return "the container has no compute capability"
	}
	for _, gpu := range b.grant.GPUs {
		// On these, CUDA would fail with error 804.
		if slices.Contains([]string{"geforce", "geforcertx", "titan", "titanrtx", "nvs"}, gpu.Brand) {
			return fmt.Sprintf("GPU %d is of the brand %s, which has no forward compatibility", gpu.Index, gpu.Brand)
		}
	}
	return ""
}
