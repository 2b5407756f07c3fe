package ocispec

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

const (
	// gpuMajor is fixed in the kernel's list of devices. The minors from firstControlMinor on
	// are nvidia-modeset and nvidiactl, which are not GPUs.
	gpuMajor          = 195
	firstControlMinor = 254

	// CapabilityFolder holds the nodes that give access to MIG instances.
	CapabilityFolder = "/dev/nvidia-caps"
)

// CapabilityPath returns the path of the node of the MIG capability with the given minor.
func CapabilityPath(minor uint32) string {
	return fmt.Sprint(CapabilityFolder, "/nvidia-cap", minor)
}

// Number identifies a character device.
type Number struct {
	Major uint32 `json:"major"`
	Minor uint32 `json:"minor"`
}

// IsGPU reports whether the device is a /dev/nvidiaN.
func (n Number) IsGPU() bool {
	return n.Major == gpuMajor && n.Minor < firstControlMinor
}

// NumberOf returns the number of a node, and false if the node is not a character device.
func NumberOf(node specs.LinuxDevice) (Number, bool) {
	return Number{uint32(node.Major), uint32(node.Minor)}, node.Type == "c"
}

// AllowedBy returns the device that a rule allows, and false unless the rule allows exactly
// one character device.
func AllowedBy(rule specs.LinuxDeviceCgroup) (Number, bool) {
	if !rule.Allow || rule.Type != "c" || isWildcard(rule.Major) || isWildcard(rule.Minor) {
		return Number{}, false
	}
	return Number{uint32(*rule.Major), uint32(*rule.Minor)}, true
}

func isWildcard(number *int64) bool {
	return number == nil || *number == -1
}

// NamedDevices returns the character devices that the spec allows one by one.
func (s *Spec) NamedDevices() []Number {
	var named []Number
	for _, rule := range s.Linux.Resources.Devices {
		if number, single := AllowedBy(rule); single {
			named = append(named, number)
		}
	}
	return named
}

// GPUNodes returns the minors of the GPUs and of the MIG capabilities for which the spec has
// both a node and a rule that names it. An ordinary pod can add neither.
func (s *Spec) GPUNodes() (gpus, capabilities []uint32) {
	return s.gpuNodesExcept(nil)
}

// UnclaimedGPUNodes is GPUNodes without the nodes of DRA claims.
func (s *Spec) UnclaimedGPUNodes() (gpus, capabilities []uint32) {
	return s.gpuNodesExcept(s.ClaimedNodes())
}

func (s *Spec) gpuNodesExcept(paths []string) (gpus, capabilities []uint32) {
	named := s.NamedDevices()
	for _, node := range s.Linux.Devices {
		number, isCharacter := NumberOf(node)
		switch {
		case !isCharacter || !slices.Contains(named, number) || slices.Contains(paths, node.Path):
		case number.IsGPU():
			gpus = append(gpus, number.Minor)
		case path.Dir(node.Path) == CapabilityFolder:
			capabilities = append(capabilities, number.Minor)
		}
	}
	return gpus, capabilities
}

// OpenGPUs returns the minors of the GPUs that the device rules let the container open. A rule
// is enough for that, because a container can usually make the node itself. A wildcard makes
// the result include minors that no GPU of the host has.
func (s *Spec) OpenGPUs() []uint32 {
	var minors []uint32
	for minor := range uint32(firstControlMinor) {
		open := false
		for _, rule := range s.Linux.Resources.Devices {
			covers := rule.Type != "b" && (isWildcard(rule.Major) || *rule.Major == gpuMajor) && (isWildcard(rule.Minor) || *rule.Minor == int64(minor))
			// A rule with the access "m" is only about making nodes.
			if covers && rule.Access != "m" {
				open = rule.Allow
			}
		}
		if open {
			minors = append(minors, minor)
		}
	}
	return minors
}

// AllowsAllDevices reports whether the container may open any device, as a privileged one may.
func (s *Spec) AllowsAllDevices() bool {
	for _, rule := range slices.Backward(s.Linux.Resources.Devices) {
		if !rule.Allow {
			return false
		}
		if (rule.Type == "" || rule.Type == "a") && isWildcard(rule.Major) && isWildcard(rule.Minor) && strings.Contains(rule.Access, "rw") {
			return true
		}
	}
	return false
}
