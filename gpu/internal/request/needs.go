package request

import (
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

const (
	capabilitiesVariable = "NVIDIA_DRIVER_CAPABILITIES"
	legacyVariable       = "CUDA_VERSION"
	requirePrefix        = "NVIDIA_REQUIRE_"

	// MemoryRequestVariable holds the soft limit, in whole MiB.
	MemoryRequestVariable = "NVIDIA_GPU_MEMORY_REQUEST"
	// MemoryLimitVariable holds the hard limit, in whole MiB.
	MemoryLimitVariable = "NVIDIA_GPU_MEMORY_LIMIT"
	// Unlimited is NVML's value for no hard limit.
	Unlimited = math.MaxUint64
)

// Requirement is an expression for package requirement, with the variable that held it.
type Requirement struct {
	Variable   string `json:"variable"`
	Expression string `json:"expression"`
}

// MemoryLimits are the bytes that the container may use of each GPU.
type MemoryLimits struct {
	// Soft is 0 unless the container asks for a soft limit.
	Soft uint64 `json:"soft"`
	Hard uint64 `json:"hard"`
}

// LimitsOn returns the container's limits on one GPU, and false if it has none there.
func (r *Request) LimitsOn(uuid string) (MemoryLimits, bool) {
	limits := MemoryLimits{Hard: Unlimited}
	if r.Memory != nil {
		limits = *r.Memory
	}
	allocated, isAllocated := r.AllocatedMemory[uuid]
	if isAllocated {
		limits = MemoryLimits{Soft: min(limits.Soft, allocated), Hard: min(limits.Hard, allocated)}
	}
	return limits, isAllocated || r.Memory != nil
}

// isLegacyImage recognises the CUDA images that were built before the NVIDIA_ variables existed.
func isLegacyImage(env ocispec.Env) bool {
	return env.Get(legacyVariable) != "" && env.Get(requirePrefix+"CUDA") == ""
}

// readNeeds reads the variables that give access to no device. Any container may set them.
func (r *Request) readNeeds(env ocispec.Env) (err error) {
	capabilities, set := env.Lookup(capabilitiesVariable)
	if !set && isLegacyImage(env) {
		capabilities = "all"
	}
	r.Capabilities, r.Requirements = capabilities, requirements(env)
	r.Memory, err = ReadMemory(env)
	return err
}

func requirements(env ocispec.Env) []Requirement {
	if disabled, _ := strconv.ParseBool(env.Get("NVIDIA_DISABLE_REQUIRE")); disabled {
		return nil
	}
	var all []Requirement
	variables := env.WithPrefix(requirePrefix)
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		// Jetson's variables have a grammar of their own.
		if !strings.HasPrefix(name, requirePrefix+"JETPACK") {
			all = append(all, Requirement{Variable: name, Expression: variables[name]})
		}
	}
	if isLegacyImage(env) {
		fields := strings.SplitN(strings.TrimSpace(env.Get(legacyVariable)), ".", 3)
		all = append(all, Requirement{Variable: legacyVariable, Expression: "cuda>=" + strings.Join(fields[:min(2, len(fields))], ".")})
	}
	return all
}

// ReadMemory returns the limits that a container's variables set, or nil if they set none.
func ReadMemory(env ocispec.Env) (*MemoryLimits, error) {
	soft, hasSoft, err := mebibytes(env, MemoryRequestVariable)
	if err != nil {
		return nil, err
	}
	hard, hasHard, err := mebibytes(env, MemoryLimitVariable)
	switch {
	case err != nil || (!hasSoft && !hasHard):
		return nil, err
	case !hasHard:
		hard = Unlimited
	case soft > hard:
		return nil, problem.Invalidf("%s (%d MiB) exceeds %s (%d MiB)", MemoryRequestVariable, soft>>20, MemoryLimitVariable, hard>>20).
			Remedyf("lower the first or raise the second")
	}
	return &MemoryLimits{Soft: soft, Hard: hard}, nil
}

func mebibytes(env ocispec.Env, variable string) (bytes uint64, set bool, err error) {
	value := strings.TrimSpace(env.Get(variable))
	if value == "" {
		return 0, false, nil
	}
	number, err := strconv.ParseUint(value, 10, 64-20)
	if err != nil {
		return 0, false, problem.Invalidf("%s is %.80q", variable, value).Remedyf("set it to a whole number of MiB, such as 4096")
	}
	return number << 20, true, nil
}
