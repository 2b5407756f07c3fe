package pipeline_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/render/cdifile"
	"nvshim/gpu/internal/request"
)

// This file models a node for the property test: its boots, kubelet and the engine.

const (
	gpuMajor, capsMajor, uvmMajor = 195, 508, 510
	cdiKind                       = "nvidia.com/gpu"
)

// boot is a node between two reboots.
type boot struct {
	root      kernel.Root
	inventory *inventory.Inventory
	// nodes maps the UUID of each device to the paths of the nodes that it needs.
	nodes map[string][]string
	// numbers maps the path of each GPU's and MIG capability's node to its major and minor.
	numbers map[string][2]int64
	cdiFile map[string]cdi.ContainerEdits
}

func randomUUID(random *rand.Rand, kind string) string {
	return fmt.Sprintf("%s-%08x-0000-0000-0000-%012x", kind, random.Uint32(), random.Uint32())
}

// randomHardware returns GPUs that have no numbers yet. Some are split into MIG devices.
func randomHardware(random *rand.Rand) []device.GPU {
	gpus := make([]device.GPU, 3+random.IntN(4))
	for i := range gpus {
		gpus[i] = device.GPU{UUID: randomUUID(random, "GPU"), BusID: fmt.Sprintf("0000:%02x:00.0", i), MIGEnabled: random.IntN(3) == 0}
		for range 3 {
			if gpus[i].MIGEnabled {
				gpus[i].MIG = append(gpus[i].MIG, device.MIGDevice{UUID: randomUUID(random, "MIG")})
			}
		}
	}
	return gpus
}

// newBoot gives the GPUs and their MIG devices random indices and minors.
func newBoot(t *testing.T, random *rand.Rand, hardware []device.GPU) *boot {
	t.Helper()
	root := t.TempDir()
	fixture.File(t, root+"/proc/devices", fmt.Sprintf("Character devices:\n%d nvidia\n%d nvidia-caps\n%d nvidia-uvm\n", gpuMajor, capsMajor, uvmMajor))
	fixture.File(t, root+"/proc/driver/nvidia/params", "DeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n")
	b := &boot{
		root: kernel.Root(root), inventory: &inventory.Inventory{Driver: driver.Driver{Version: "550.1", View: "/view"}},
		nodes: map[string][]string{}, numbers: map[string][2]int64{},
	}
	minors := random.Perm(len(hardware))
	for index, i := range random.Perm(len(hardware)) {
		gpu := hardware[i]
		gpu.Index, gpu.Minor, gpu.MIG = index, minors[index], slices.Clone(gpu.MIG)
		gpuNode := fmt.Sprint("/dev/nvidia", gpu.Minor)
		b.nodes[gpu.UUID], b.numbers[gpuNode] = []string{gpuNode}, [2]int64{gpuMajor, int64(gpu.Minor)}
		random.Shuffle(len(gpu.MIG), func(i, j int) { gpu.MIG[i], gpu.MIG[j] = gpu.MIG[j], gpu.MIG[i] })
		for j := range gpu.MIG {
			mig := &gpu.MIG[j]
			mig.Index, mig.GPUInstance, b.nodes[mig.UUID] = j, j, []string{gpuNode}
			for k, name := range kernel.InstanceCapabilities(gpu.Minor, j, 0) {
				minor := 100*gpu.Minor + 10*j + k
				fixture.File(t, root+"/proc/driver/nvidia/capabilities/"+name, fmt.Sprintf("DeviceFileMinor: %d\nDeviceFileMode: 292\n", minor))
				path := fmt.Sprint("/dev/nvidia-caps/nvidia-cap", minor)
				b.nodes[mig.UUID], b.numbers[path] = append(b.nodes[mig.UUID], path), [2]int64{capsMajor, int64(minor)}
				mig.CapabilityMinors = append(mig.CapabilityMinors, uint32(minor))
			}
		}
		b.inventory.GPUs = append(b.inventory.GPUs, gpu)
		b.inventory.Facts.Kernel.Cards = append(b.inventory.Facts.Kernel.Cards, kernel.Card{BusID: gpu.BusID, Minor: gpu.Minor})
	}

	_, all, err := pipeline.Pipeline{Root: b.root}.ForRequest(request.Request{All: true}, b.inventory)
	require.NoError(t, err)
	file, err := cdifile.Render(all, cdiKind, "/shim", true)
	require.NoError(t, err)
	b.cdiFile = map[string]cdi.ContainerEdits{"": {ContainerEdits: &file.ContainerEdits}}
	for _, d := range file.Devices {
		b.cdiFile[cdiKind+"="+d.Name] = cdi.ContainerEdits{ContainerEdits: &d.ContainerEdits}
	}
	return b
}

// allocatable returns the whole GPUs that are not split, and the MIG devices.
func (b *boot) allocatable() []device.Device {
	return slices.DeleteFunc(device.All(b.inventory.GPUs), func(d device.Device) bool { return d.MIG == nil && d.GPU.MIGEnabled })
}

// nodesOf returns the sorted nodes of the devices, and false if one of them is gone.
func (b *boot) nodesOf(uuids []string) ([]string, bool) {
	nodes := []string{}
	for _, uuid := range uuids {
		if b.nodes[uuid] == nil {
			return nil, false
		}
		nodes = append(nodes, b.nodes[uuid]...)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes), true
}

// writeCheckpoint records the answer as kubelet does, after another pod's.
func writeCheckpoint(t *testing.T, dir string, ids []string, response *api.ContainerAllocateResponse) {
	t.Helper()
	type entry struct {
		PodUID, ContainerName, ResourceName string
		DeviceIDs                           map[string][]string
		AllocResp                           []byte
	}
	encoded, err := proto.Marshal(response)
	require.NoError(t, err)
	entries := []entry{{"other", "main", "nvidia.com/gpu", map[string][]string{"0": {"GPU-" + strings.Repeat("0", 36)}}, nil}}
	if len(ids) > 0 {
		entries = append(entries, entry{"uid", "main", "nvidia.com/gpu", map[string][]string{"0": ids}, encoded})
	}
	content, err := json.Marshal(map[string]map[string][]entry{"Data": {"PodDeviceEntries": entries}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(dir+"/kubelet_internal_checkpoint", content, 0o600))
}

// addAnswer does to a spec what kubelet and the engine do with a plugin's answer. cdiFile is nil
// for an engine that ignores CDI. The result is false if the engine itself fails, because a node
// or a CDI name that the answer holds no longer exists.
func (b *boot) addAnswer(t *testing.T, spec *specs.Spec, response *api.ContainerAllocateResponse, cdiFile map[string]cdi.ContainerEdits) bool {
	t.Helper()
	for _, m := range response.Mounts {
		spec.Mounts = append(spec.Mounts, specs.Mount{Source: m.HostPath, Destination: m.ContainerPath, Type: "bind"})
	}
	for _, d := range response.Devices {
		number, exists := b.numbers[d.HostPath]
		if !exists {
			return false
		}
		spec.Linux.Devices = append(spec.Linux.Devices, specs.LinuxDevice{Path: d.ContainerPath, Type: "c", Major: number[0], Minor: number[1]})
		rule := specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: &number[0], Minor: &number[1], Access: d.Permissions}
		spec.Linux.Resources.Devices = append(spec.Linux.Resources.Devices, rule)
	}
	_, names, err := cdi.ParseAnnotations(response.Annotations)
	require.NoError(t, err)
	for _, d := range response.CdiDevices {
		names = append(names, d.Name)
	}
	if len(names) == 0 || cdiFile == nil {
		return true
	}
	for _, name := range append(names, "") {
		edits, exists := cdiFile[name]
		if !exists {
			return false
		}
		require.NoError(t, edits.Apply(spec))
	}
	return true
}

// canOpen evaluates a spec's device rules as the kernel does: the last rule that matches decides.
func canOpen(spec *specs.Spec, major, minor int64) bool {
	open := false
	for _, rule := range spec.Linux.Resources.Devices {
		if (rule.Major == nil || *rule.Major == major) && (rule.Minor == nil || *rule.Minor == minor) {
			open = rule.Allow
		}
	}
	return open
}

// openNodes returns the sorted nodes of GPUs and MIG devices that a spec lets a container open.
func (b *boot) openNodes(spec *specs.Spec) []string {
	nodes := []string{}
	for path, number := range b.numbers {
		if canOpen(spec, number[0], number[1]) {
			nodes = append(nodes, path)
		}
	}
	slices.Sort(nodes)
	return nodes
}
