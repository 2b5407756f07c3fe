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

// MIGConfig is the capability to create and destroy MIG instances, and MIGMonitor is the
// capability to monitor them.
const (
	MIGConfig  = "mig/config"
	MIGMonitor = "mig/monitor"
)

// MIGInstances lists the existing GPU instances, as paths like gpu0/mig/gi1, followed by the
// existing compute instances, as paths like gpu0/mig/gi1/ci0. Stored inventories are compared
// with this list, so its order must not change.
func (r Root) MIGInstances() []string {
	// Every container start runs this. Globs would read each folder several times.
	entries := func(folder, prefix string) (paths []string) {
		all, _ := os.ReadDir(r.path(capabilitiesDir, folder))
		for _, entry := range all {
			if strings.HasPrefix(entry.Name(), prefix) {
				paths = append(paths, path.Join(folder, entry.Name()))
			}
		}
		return paths
	}
	var gpuInstances, computeInstances []string
	for _, gpu := range entries("", "gpu") {
		gpuInstances = append(gpuInstances, entries(gpu+"/mig", "gi")...)
	}
	for _, instance := range gpuInstances {
		computeInstances = append(computeInstances, entries(instance, "ci")...)
	}
	return append(gpuInstances, computeInstances...)
}

// InstanceCapabilities returns the two capabilities that a MIG device needs.
func InstanceCapabilities(gpuMinor, gpuInstance, computeInstance int) []string {
	instance := fmt.Sprintf("gpu%d/mig/gi%d", gpuMinor, gpuInstance)
	return []string{instance + "/access", fmt.Sprintf("%s/ci%d/access", instance, computeInstance)}
}

// Capability returns the minor and the mode of a capability's node. It fails if the capability
// does not exist now.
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

// InstanceMinors maps each GPU's minor to the capability minors of all MIG instances that could
// ever exist on that GPU. The map is empty if the driver has no MIG support.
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
