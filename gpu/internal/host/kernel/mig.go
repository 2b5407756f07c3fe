package kernel

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
)

// The capabilities to create and destroy MIG instances, and to watch them.
const (
	MIGConfig  = "mig/config"
	MIGMonitor = "mig/monitor"
)

// MIGInstances lists the live GPU and compute instances, as paths like
// gpu0/mig/gi1 and gpu0/mig/gi1/ci0.
func (r Root) MIGInstances() []string {
	tree := os.DirFS(r.path(capabilitiesDir))
	// Glob fails only on a bad pattern.
	gpuInstances, _ := fs.Glob(tree, "gpu*/mig/gi*")
	computeInstances, _ := fs.Glob(tree, "gpu*/mig/gi*/ci*")
	return append(gpuInstances, computeInstances...)
}

// InstanceCapabilities returns the two capabilities that a MIG device needs.
func InstanceCapabilities(gpuMinor, gpuInstance, computeInstance int) []string {
	instance := fmt.Sprintf("gpu%d/mig/gi%d", gpuMinor, gpuInstance)
	return []string{instance + "/access", fmt.Sprintf("%s/ci%d/access", instance, computeInstance)}
}

// Capability returns the minor and mode of a live capability's node.
func (r Root) Capability(name string) (minor uint32, mode fs.FileMode, err error) {
	file := path.Join(capabilitiesDir, name)
	// The copy stays after the MIG instance is destroyed, so the original must still exist.
	if _, err := os.Stat(r.path(file)); err != nil {
		return 0, 0, err
	}
	text, err := r.readConstant(file)
	if err != nil {
		return 0, 0, err
	}
	minor, hasMinor := numberField(text, "DeviceFileMinor")
	bits, hasMode := numberField(text, "DeviceFileMode")
	if !hasMinor || !hasMode {
		return 0, 0, fmt.Errorf("%s lacks DeviceFileMinor or DeviceFileMode", r.path(file))
	}
	return minor, fs.FileMode(bits).Perm(), nil
}

// InstanceMinors returns, by GPU minor, the minors of all instances that could
// ever exist. It is empty where the driver has no MIG.
func (r Root) InstanceMinors() (map[int][]uint32, error) {
	text, err := r.readConstant(migMinorsFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	minors := map[int][]uint32{}
	for line := range strings.Lines(text) {
		name, number, _ := strings.Cut(strings.TrimSpace(line), " ")
		owner, _, _ := strings.Cut(name, "/")
		gpu, gpuErr := strconv.Atoi(strings.TrimPrefix(owner, "gpu"))
		minor, minorErr := strconv.ParseUint(number, 10, 32)
		if gpuErr == nil && minorErr == nil {
			minors[gpu] = append(minors[gpu], uint32(minor))
		}
	}
	return minors, nil
}
