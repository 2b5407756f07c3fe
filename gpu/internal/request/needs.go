package request

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

const (
	capabilitiesVariable = "NVIDIA_DRIVER_CAPABILITIES"
	legacyVariable       = "CUDA_VERSION"
	requirePrefix        = "NVIDIA_REQUIRE_"

	// MemoryRequestVariable holds the soft limit, in whole MiB.
	MemoryRequestVariable = "NVIDIA_GPU_MEMORY_REQUEST"
	// MemoryLimitVariable holds the hard limit.
	MemoryLimitVariable = "NVIDIA_GPU_MEMORY_LIMIT"
	// Unlimited is NVML's value for no hard limit.
	Unlimited = math.MaxUint64
)

// Requirement is an expression of package requirement, and where it came from.
type Requirement struct {
	Variable   string `json:"variable"`
	Expression string `json:"expression"`
}

// MemoryLimits are the bytes that the container may use of each GPU.
type MemoryLimits struct {
	Soft uint64 `json:"soft"`
	Hard uint64 `json:"hard"`
}

// isLegacyImage recognises CUDA images from before the NVIDIA_ variables.
func isLegacyImage(env environment) bool {
	return env.get(legacyVariable) != "" && env.get(requirePrefix+"CUDA") == ""
}

// readNeeds reads the variables that give the container no device, so that any
// container may set them.
func (r *Request) readNeeds(env environment) (err error) {
	var set bool
	if r.Capabilities, set = env.lookup(capabilitiesVariable); !set && isLegacyImage(env) {
		r.Capabilities = "all"
	}
	r.Requirements = requirements(env)
	r.Memory, err = memoryLimits(env)
	return err
}

func requirements(env environment) []Requirement {
	if disabled, _ := strconv.ParseBool(env.get("NVIDIA_DISABLE_REQUIRE")); disabled {
		return nil
	}
	var all []Requirement
	variables := env.withPrefix(requirePrefix)
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		// Jetson's variables have a grammar of their own.
		if !strings.HasPrefix(name, requirePrefix+"JETPACK") {
			all = append(all, Requirement{Variable: name, Expression: variables[name]})
		}
	}
	if isLegacyImage(env) {
		fields := strings.SplitN(strings.TrimSpace(env.get(legacyVariable)), ".", 3)
		all = append(all, Requirement{Variable: legacyVariable, Expression: "cuda>=" + strings.Join(fields[:min(2, len(fields))], ".")})
	}
	return all
}

func memoryLimits(env environment) (*MemoryLimits, error) {
	soft, hasSoft, err := mebibytes(env, MemoryRequestVariable)
	if err != nil {
		return nil, err
	}
	hard, hasHard, err := mebibytes(env, MemoryLimitVariable)
	switch {
	case err != nil || (!hasSoft && !hasHard):
		return nil, err
	case !hasSoft:
		soft = hard
	case !hasHard:
		hard = Unlimited
	case soft > hard:
		return nil, fmt.Errorf("%s (%d MiB) exceeds %s (%d MiB): lower the first or raise the second", MemoryRequestVariable, soft>>20, MemoryLimitVariable, hard>>20)
	}
	return &MemoryLimits{Soft: soft, Hard: hard}, nil
}

func mebibytes(env environment, variable string) (bytes uint64, set bool, err error) {
	value := strings.TrimSpace(env.get(variable))
	if value == "" {
		return 0, false, nil
	}
	number, err := strconv.ParseUint(value, 10, 64-20)
	if err != nil {
		return 0, false, fmt.Errorf("%s is %.80q: set it to a whole number of MiB, such as 4096", variable, value)
	}
	return number << 20, true, nil
}
