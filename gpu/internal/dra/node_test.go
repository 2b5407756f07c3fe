package dra

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	cdilibrary "tags.cncf.io/container-device-interface/pkg/cdi"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/monitor"
	"nvshim/internal/claim"
)

const gibibyte = 1 << 30

// bed is a driver in a pod, on a host that is made of files. The host can enforce shares.
type bed struct {
	testing.TB
	*Node
	config   Config
	observed Observation
}

func uuidOf(kind string, n int) string {
	return fmt.Sprintf("%s-%08d-0000-0000-0000-000000000000", kind, n)
}

// gpusWithMinors returns GPUs of 16 GiB. The UUID of each follows from its position.
func gpusWithMinors(minors ...int) []device.GPU {
	var gpus []device.GPU
	for i, minor := range minors {
		gpus = append(gpus, device.GPU{Index: i, UUID: uuidOf("GPU", i), Minor: minor, MemoryBytes: 16 * gibibyte, Persistent: new(true)})
	}
	return gpus
}

func withMIG(gpu device.GPU, starts ...int) device.GPU {
	gpu.MIGEnabled = true
	for i, start := range starts {
		gpu.MIG = append(gpu.MIG, device.MIGDevice{
			Index: i, UUID: uuidOf("MIG", start), GPUInstance: i, Profile: "1g.2gb", MemoryBytes: 2 * gibibyte,
			Placement: &device.Placement{ProfileID: 19, Start: start, Size: 1},
		})
	}
	return gpu
}

func newBed(t testing.TB, options claim.Options, gpus []device.GPU) *bed {
	root := t.TempDir()
	fixture.LoadedModule(t, root)
	fixture.File(t, root+"/proc/devices", "Character devices:\n195 nvidia\n508 nvidia-caps\n510 nvidia-uvm\n")
	fixture.File(t, root+"/proc/driver/nvidia/params", "DeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n")
	fixture.File(t, root+"/sys/fs/cgroup/cgroup.controllers", "cpu misc\n")
	fixture.File(t, root+"/host-state/inventory.json", `{"format": 1, "driver": {"version": "615.71.09", "view": "/host/view",
		"files": [{"kind": "lib", "name": "libnvidia-ml.so.615.71.09", "source": "/host/view/lib/nvml"},
			{"kind": "lib", "name": "libcuda.so.615.71.09", "source": "/host/view/lib/cuda"}]}}`)
	options.CDIFolder, options.HostState, options.Cgroups = root+"/run/cdi", root+"/host-state", root+"/sys/fs/cgroup"
	b := &bed{TB: t, config: Config{Options: options, Root: kernel.Root(root), Kubelet: kubelet.Dir(root + "/kubelet"), Records: claim.Dir(root + "/claims"), Programs: "/host/bin"}}
	b.restart()
	t.Cleanup(func() { b.Close() })
	b.probe(gpus)
	return b
}

func (b *bed) restart() {
	if b.Node != nil {
		b.Close()
	}
	var err error
	b.Node, err = Open(b.config)
	require.NoError(b, err)
}

func (b *bed) reboot(gpus []device.GPU) {
	fixture.File(b, string(b.config.Root)+"/proc/sys/kernel/random/boot_id", b.bootID+"+\n")
	require.NoError(b, os.RemoveAll(b.config.CDIFolder))
	b.restart()
	b.probe(gpus)
}

func (b *bed) probe(gpus []device.GPU) Offer {
	for _, d := range device.All(gpus) {
		if d.MIG == nil {
			continue
		}
		for i, name := range kernel.InstanceCapabilities(d.GPU.Minor, d.MIG.GPUInstance, 0) {
			fixture.File(b, string(b.config.Root)+"/proc/driver/nvidia/capabilities/"+name, fmt.Sprintf("DeviceFileMinor: %d\nDeviceFileMode: 292\n", 10*d.MIG.GPUInstance+i))
		}
	}
	facts, err := inventory.ReadKernelFacts(b.config.Root)
	require.NoError(b, err)
	inv := &inventory.Inventory{Facts: inventory.Facts{Kernel: facts}, Driver: driver.Driver{Version: "615.71.09", View: "/pod/view"}, LimitsMemory: true, GPUs: gpus}
	b.observed.State = monitor.State{Inventory: inv, GPUs: gpus}
	return b.Update(b.observed)
}

// withOldDriver makes the last probe one of a driver that has no limits.
func (b *bed) withOldDriver() {
	inv := *b.observed.Inventory
	inv.LimitsMemory, b.observed.Inventory = false, &inv
	b.Update(b.observed)
}

// offered returns "NAME:SHARES" for each device.
func (b *bed) offered() []string {
	var names []string
	for _, d := range b.Update(b.observed).Devices {
		names = append(names, d.Name+":"+string(d.Shares))
	}
	return names
}

func claimOf(uid string, results ...claim.Result) claim.Claim {
	return claim.Claim{Ref: claim.Ref{UID: uid, Namespace: "default", Name: uid}, Results: results}
}

func whole(name string) claim.Result {
	return claim.Result{Device: name}
}

func share(name string, gibibytes uint64) claim.Result {
	return claim.Result{Device: name, ShareID: fmt.Sprint("share", gibibytes), ShareBytes: gibibytes * gibibyte}
}

// try prepares a claim without waiting.
func (b *bed) try(uid string, results ...claim.Result) error {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, err := b.Prepare(ctx, claimOf(uid, results...))
	return err
}

// deviceEdits reads a claim's file as an engine does, and returns each device's nodes and hook arguments.
func (b *bed) deviceEdits(uid string) map[string][]string {
	spec, err := cdilibrary.ReadSpec(b.cdiPath(uid), 0)
	require.NoError(b, err)
	edits := map[string][]string{}
	for _, d := range spec.Devices {
		for _, node := range d.ContainerEdits.DeviceNodes {
			edits[d.Name] = append(edits[d.Name], node.Path)
		}
		for _, hook := range d.ContainerEdits.Hooks {
			edits[d.Name] = append(edits[d.Name], hook.Args...)
		}
	}
	return edits
}

func (b *bed) files() []string {
	records, _ := filepath.Glob(string(b.config.Records) + "/*")
	specs, _ := filepath.Glob(b.config.CDIFolder + "/*")
	var names []string
	for _, path := range slices.Concat(records, specs) {
		names = append(names, filepath.Base(path))
	}
	return names
}

// pluginHas writes kubelet's checkpoint. The ids are those of the resource nvidia.com/gpu.
func (b *bed) pluginHas(offered, held []string) {
	offeredJSON, _ := json.Marshal(offered)
	heldJSON, _ := json.Marshal(held)
	path := filepath.Join(string(b.config.Kubelet), kubelet.CheckpointName)
	// The file is renamed into place, as kubelet does it, so that it has a new inode.
	fixture.File(b, path+".new", fmt.Sprintf(`{"Data": {
		"PodDeviceEntries": [{"ResourceName": "nvidia.com/gpu", "DeviceIDs": {"0": %s}}],
		"RegisteredDevices": {"nvidia.com/gpu": %s, "nvidia.com/hostdev": ["0000:01:00.0"]}}}`, heldJSON, offeredJSON))
	require.NoError(b, os.Rename(path+".new", path))
}

func TestASecondDriverIsRefused(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0))
	_, err := Open(b.config)
	require.ErrorContains(t, err, "another nvshim dra serves this node")
}

func TestAPodWithoutTheHostsPathsPreparesNothing(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0))
	require.NoError(t, os.Remove(b.config.HostState+"/inventory.json"))
	require.NoError(t, b.probe(gpusWithMinors(0)).Err, "the last paths still hold")
	b.restart()
	offer := b.probe(gpusWithMinors(0))
	require.Contains(t, offer.Devices[0].Fault, "does not say where the host has driver 615.71.09")
	require.ErrorIs(t, b.try("a", whole("gpu-0")), offer.Err)
}
