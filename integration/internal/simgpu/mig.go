package simgpu

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"strings"

	"nvshim/integration/internal/shell"
)

// The minor numbers of the config and monitor capabilities, which belong to no MIG instance.
const (
	ConfigMinor  = 1
	MonitorMinor = 2

	gpuInstances     = 15
	computeInstances = 8
	memorySlices     = 8
)

// Slice is a MIG device that fills its GPU instance.
type Slice struct {
	UUID        string
	GPUInstance int
	// Size is the N of the profile Ng.
	Size int
	// Variant is the suffix of the profile's name, such as "+me". Under NVIDIA's NVML, the
	// only possible variant is "+me", and only for a slice of size 1.
	Variant string
}

// Minors returns the minor numbers of the slice's two capabilities: first the GPU
// instance's, then the compute instance's.
func (s Slice) Minors(gpu GPU) (int, int) {
	minor := 3 + (gpu.Minor*gpuInstances+s.GPUInstance)*(1+computeInstances)
	return minor, minor + 1
}

// Partition turns MIG on for the GPU of the given index, and replaces the GPU's MIG devices
// with slices. One that the GPU has already keeps its place, and a new one takes the first that is free.
func Partition(index int, slices ...Slice) error {
	gpu := GPUs()[index]
	tree := fmt.Sprintf("%s/capabilities/gpu%d", procDir, gpu.Minor)
	starts, err := place(index, slices)
	if err != nil {
		return err
	}
	var table strings.Builder
	for _, s := range slices {
		fmt.Fprintf(&table, "%s %d %d %d %d %s\n", s.UUID, starts[s.UUID], s.width(), s.GPUInstance, s.Size, s.Variant)
	}
	errs := []error{replaceState(fmt.Sprint("mig", index), table.String()), os.RemoveAll(tree)}
	for _, s := range slices {
		outer, inner := s.Minors(gpu)
		instance := fmt.Sprintf("%s/mig/gi%d", tree, s.GPUInstance)
		errs = append(errs, writeCapability(instance+"/access", outer, 0o444), writeCapability(instance+"/ci0/access", inner, 0o444))
	}
	return errors.Join(errs...)
}

// width returns how many of the GPU's memory slices the instance takes, as on an A100.
func (s Slice) width() int {
	return 1 << bits.Len(uint(s.Size-1))
}

// place returns the first memory slice of each instance, by UUID.
func place(index int, slices []Slice) (map[string]int, error) {
	starts, taken := map[string]int{}, 0
	take := func(s Slice, start int) {
		mask := (1<<s.width() - 1) << start
		if _, placed := starts[s.UUID]; !placed && taken&mask == 0 {
			starts[s.UUID], taken = start, taken|mask
		}
	}
	// There is no table while MIG mode is off.
	table, _ := os.ReadFile(fmt.Sprint(stateDir, "/mig", index))
	for _, s := range slices {
		var start, width int
		_, line, _ := strings.Cut(string(table), s.UUID+" ")
		if _, err := fmt.Sscan(line, &start, &width); err == nil && width == s.width() {
			take(s, start)
		}
	}
	for _, s := range slices {
		for start := 0; start < memorySlices; start += s.width() {
			take(s, start)
		}
		if _, placed := starts[s.UUID]; !placed {
			return nil, fmt.Errorf("GPU %d has no room for the %dg instance %s", index, s.Size, s.UUID)
		}
	}
	return starts, nil
}

// Unpartition turns MIG off for the GPU of the given index.
func Unpartition(index int) error {
	return errors.Join(Partition(index), os.Remove(fmt.Sprint(stateDir, "/mig", index)))
}

// ForbidCreatingCapability does what root's `echo "DeviceFileModify: 0"` into a capability's file
// does. name is the file's path under /proc/driver/nvidia/capabilities.
func ForbidCreatingCapability(name string) error {
	path := procDir + "/capabilities/" + name
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return shell.WriteFile(path, strings.Replace(string(text), "DeviceFileModify: 1", "DeviceFileModify: 0", 1), 0o444)
}

func writeCapability(path string, minor, mode int) error {
	return shell.WriteFile(path, fmt.Sprintf("DeviceFileMinor: %d\nDeviceFileMode: %d\nDeviceFileModify: 1\n", minor, mode), 0o444)
}

func writeMIGFiles() error {
	var table strings.Builder
	fmt.Fprintf(&table, "config %d\nmonitor %d\n", ConfigMinor, MonitorMinor)
	for gpu := range maxGPUs {
		for instance := range gpuInstances {
			minor, _ := Slice{GPUInstance: instance}.Minors(GPU{Minor: gpu})
			fmt.Fprintf(&table, "gpu%d/gi%d/access %d\n", gpu, instance, minor)
			for compute := range computeInstances {
				fmt.Fprintf(&table, "gpu%d/gi%d/ci%d/access %d\n", gpu, instance, compute, minor+1+compute)
			}
		}
	}
	return errors.Join(
		shell.WriteFile("/proc/driver/nvidia-caps/mig-minors", table.String(), 0o444),
		writeCapability(procDir+"/capabilities/mig/config", ConfigMinor, 0o400),
		writeCapability(procDir+"/capabilities/mig/monitor", MonitorMinor, 0o444))
}
