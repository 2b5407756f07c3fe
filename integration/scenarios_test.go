//go:build integration

package integration

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containerd/cgroups/v3"
	"github.com/containerd/cgroups/v3/cgroup2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

// A scenario holds on every driver. `make test` runs each on our own NVML, and
// `make test-driver` on NVIDIA's, so that ours cannot be kinder than theirs unnoticed.
type scenario struct {
	claim string
	run   func(h *host)
}

func scenarios() []scenario {
	return []scenario{
		{"the inventory is the hardware's", (*host).inventoryIsTheHardwares},
		{"nvidia-smi lists what was requested", (*host).smiListsWhatWasRequested},
		{"a forged node opens no other GPU", (*host).forgedNodeOpensNoOtherGPU},
		{"NVML holds every GPU that it may open", (*host).nvmlHoldsEveryGPU},
		{"a MIG device is seen alone, under its profile", (*host).migDeviceIsSeenAlone},
		{"a MIG device's placement is known", (*host).migPlacementIsKnown},
		{"a change of MIG mode is noticed", (*host).migModeChangeIsNoticed},
		{"a lost GPU keeps its index", (*host).lostGPUKeepsItsIndex},
		{"an uninitialised GPU is missed until it recovers", func(h *host) { h.droppedGPUIsMissedUntilItRecovers(simgpu.Uninitialised) }},
		{"a drained GPU is missed until it recovers", func(h *host) { h.droppedGPUIsMissedUntilItRecovers(simgpu.Drained) }},
		{"an excluded GPU is no fault", (*host).excludedGPUIsNoFault},
		{"a GPU that the host's own cgroup denies is no fault", (*host).deniedGPUIsNoFault},
		{"a GPU whose node was removed stays away", (*host).removedGPUStaysAway},
		{"starts share a probe that finds a lost GPU", (*host).startsShareAPartialProbe},
		{"a warm start and an idle plugin take no lock of the driver's", (*host).warmStartTakesNoLock},
		{"doctor sees persistence mode and the fabric", (*host).doctorSeesPersistenceAndFabric},
		{"the plugin lets go of a lost GPU", (*host).pluginLetsGoOfALostGPU},
		{"the plugin follows a GPU that NVML drops", (*host).pluginFollowsADroppedGPU},
		{"an exclusion stays with its GPU when NVML drops another", (*host).exclusionStaysWithItsGPU},
		{"the CDI file follows a probe that misses a GPU", (*host).cdiFileFollowsADroppedGPU},
		{"a GPU that needs a reset gets one and returns", (*host).gpuIsResetAndReturns},
		{"an operator returns a GPU to service", (*host).operatorReturnsAGPU},
		{"an Xid costs only what it affects", (*host).xidCostsOnlyWhatItAffects},
		{"the metrics invent no figure", (*host).metricsInventNothing},
	}
}

func TestScenariosOnOurOwnNVML(t *testing.T) {
	t.Parallel()
	for _, s := range scenarios() {
		t.Run(s.claim, func(t *testing.T) { onGPUHost(t, s.run) })
	}
}

// listedGPU is an entry of `nvshim list --json`.
type listedGPU struct {
	Index, Minor             int
	UUID, BusID, Model, Arch string
	Fault                    string
	MemoryBytes              uint64
	Persistent, MIGEnabled   bool
	Links                    []struct{ To, NVLinks int }
	MIG                      []struct{ UUID, Profile string }
}

func (h *host) listed() []listedGPU {
	h.Helper()
	var listing struct{ GPUs []listedGPU }
	h.NoError(json.Unmarshal([]byte(h.must("nvshim", "list", "--json")), &listing))
	return listing.GPUs
}

// uuidsIn returns the UUIDs that `nvidia-smi -L` has printed.
func uuidsIn(output string) []string {
	var uuids []string
	for _, match := range regexp.MustCompile(`\(UUID: (\S+)\)`).FindAllStringSubmatch(output, -1) {
		uuids = append(uuids, match[1])
	}
	return uuids
}

// seenBy returns the devices that nvidia-smi lists in a container with these flags.
func (h *host) seenBy(flags ...string) []string {
	h.Helper()
	return uuidsIn(h.sh("nvidia-smi -L", flags...))
}

func uuidsAt(indices ...int) []string {
	var uuids []string
	for _, index := range indices {
		uuids = append(uuids, simgpu.GPUs()[index].UUID)
	}
	return uuids
}

func (h *host) inventoryIsTheHardwares() {
	listed := h.listed()
	h.Len(listed, len(simgpu.GPUs()))
	for i, gpu := range simgpu.GPUs() {
		h.Len(listed[i].Links, len(listed)-1)
		for _, link := range listed[i].Links {
			h.Equal(link.To == i^2, link.NVLinks == 2, "the NVLinks from GPU %d to GPU %d", i, link.To)
		}
		listed[i].Links = nil
		h.Equal(listedGPU{Index: i, Minor: gpu.Minor, UUID: gpu.UUID, BusID: gpu.BusID(), Model: gpu.Model, Arch: gpu.Arch, MemoryBytes: 16 << 30, Persistent: true}, listed[i])
	}
	h.Regexp(`Driver: +`+simgpu.ModuleVersion()+` \(CUDA 12\.\d\)`, h.must("nvshim", "list"))
	h.Equal(allUUIDs(), uuidsIn(h.must("nvidia-smi", "-L")))
	h.Empty(h.diagnose())
}

func (h *host) smiListsWhatWasRequested() {
	third := simgpu.GPUs()[2]
	for _, c := range []struct {
		request string
		indices []int
	}{{"0", []int{0}}, {"3,1", []int{1, 3}}, {third.UUID, []int{2}}, {third.BusID(), []int{2}}, {"all", []int{0, 1, 2, 3}}} {
		h.Equal(uuidsAt(c.indices...), h.seenBy(gpus(c.request)), c.request)
	}
	h.Empty(uuidsIn(h.sh("nvidia-smi -L; true", gpus("none"))))
	h.Equal(uuidsAt(1), h.seenBy(gpus("1"), "--user=1000:1000", "--read-only"))
	h.Equal(uuidsAt(1), uuidsIn(h.exec(h.start(h.inUserNamespace(task{id: "userns", spec: withGPUs("1")})), "nvidia-smi -L")))

	h.generateCDI(cdiFile)
	h.Equal(uuidsAt(3), h.seenBy(onStockShim(cdiDevice("3"))...))
	h.NoError(sandbox.Mount("tmpfs", views, "tmpfs", unix.MS_NOEXEC, ""))
	h.Contains(h.must("nvshim", "list"), "mounted one by one")
	h.Equal(uuidsAt(1), h.seenBy(gpus("1")))
}

func (h *host) forgedNodeOpensNoOtherGPU() {
	root := h.copyOfDebian()
	h.NoError(image.AddProgram(root, "mknod"))
	const forge = "for n in 0 1 3; do mknod -m 666 /dev/nvidia$n c 195 $n; done; nvidia-smi -L; ls /proc/driver/nvidia/gpus/*/*"
	output := h.run(gpus("0"), h.importRoot(root), "c", "sh", "-c", forge)
	h.Equal(uuidsAt(0), uuidsIn(output))
	h.Equal(1, strings.Count(output, "/information"), output)
}

func (h *host) nvmlHoldsEveryGPU() {
	h.must("nvshim", "probe")
	nvml, _ := filepath.Glob(views + "/v1/*/*/lib/libnvidia-ml.so.1")
	held := func(argument string) (indices []int) {
		reader, writer, err := os.Pipe()
		h.NoError(err)
		defer reader.Close()
		watcher := exec.Command("nvshim", "nvidia-watch", nvml[0], argument)
		watcher.ExtraFiles = []*os.File{writer}
		h.NoError(errors.Join(watcher.Start(), writer.Close()))
		var first struct{ UUID, Trouble string }
		h.NoError(json.NewDecoder(reader).Decode(&first))
		h.Empty(first.Trouble)
		for i, gpu := range simgpu.GPUs() {
			if len(gpu.Holders()) > 0 {
				indices = append(indices, i)
			}
		}
		h.NoError(watcher.Process.Kill())
		_ = watcher.Wait()
		return indices
	}
	second := simgpu.GPUs()[1]
	h.Equal([]int{0, 1, 2, 3}, held(second.UUID))
	h.Equal([]int{1}, held(second.UUID+"="+second.Node()))
}

func (h *host) migDeviceIsSeenAlone() {
	withMedia := other1g
	withMedia.Variant = "+me"
	h.NoError(simgpu.Partition(1, slice4g, slice2g, withMedia))
	h.Equal([]struct{ UUID, Profile string }{{slice4g.UUID, "4g.8gb"}, {slice2g.UUID, "2g.4gb"}, {withMedia.UUID, "1g.2gb+me"}}, h.listed()[1].MIG)
	for _, id := range []string{"1:1", slice2g.UUID} {
		h.Equal(append(uuidsAt(1), slice2g.UUID), h.seenBy(gpus(id)), id)
	}
}

func (h *host) migModeChangeIsNoticed() {
	const warning = "GPU 1 is in MIG mode"
	explain := func() string { return h.must("nvshim", "explain", "--env=NVIDIA_VISIBLE_DEVICES=1") }
	h.NotContains(explain(), warning)

	// On Ampere, the new mode takes effect with a reset.
	h.NoError(simgpu.Partition(1))
	h.must("nvidia-smi", "-r", "-i", "1")
	h.Contains(explain(), warning)

	// From Hopper on there is none.
	h.NoError(simgpu.Unpartition(1))
	h.eventually("a start sees the whole GPU", func() bool { return !strings.Contains(explain(), warning) })
	h.NoError(simgpu.Partition(1))
	h.eventually("the list shows MIG mode", func() bool { return h.listed()[1].MIGEnabled })
	h.Contains(explain(), warning)
}

func (h *host) lostGPUKeepsItsIndex() {
	h.NoError(errors.Join(simgpu.LostGPU.Set(2), simgpu.Uninitialised.Set(1)))
	listed := h.listed()
	h.Equal([]string{"0000:1a:00.0", "0000:86:00.0", "0000:af:00.0", "0000:3b:00.0"}, []string{listed[0].BusID, listed[1].BusID, listed[2].BusID, listed[3].BusID})
	h.NoError(simgpu.Uninitialised.Clear())

	h.Contains(h.diagnose(), "fail GPUs: GPU 2 is not usable (GPU is lost) at 0000:86:00.0")
	h.Equal(uuidsAt(3), h.seenBy(gpus("3")))
	h.Equal(uuidsAt(0, 1, 3), h.seenBy(gpus("all")))
	for _, id := range []string{"2", "0000:86:00.0"} {
		h.Contains(h.refusal(gpus(id)), "GPU 2 is not usable (GPU is lost)")
	}
}

func (h *host) droppedGPUIsMissedUntilItRecovers(fault simgpu.Fault) {
	const missing = "NVML does not list 0000:3b:00.0"
	h.NoError(fault.Set(1))
	h.Equal(uuidsAt(0, 2, 3), uuidsIn(h.must("nvidia-smi", "-L")))
	h.Equal(uuidsAt(0, 2, 3), h.seenBy(gpus("all")))
	h.eventuallyLogged(`out of \"all\": ` + missing)
	h.Equal(uuidsAt(2), h.seenBy(gpus("1")), "as nvidia-smi numbers it")
	h.eventuallyLogged("the index 1 leads to " + uuidsAt(2)[0] + " only while " + missing)
	for _, id := range []string{uuidsAt(1)[0], "0000:3b:00.0"} {
		h.Contains(h.refusal(gpus(id)), missing)
	}
	h.Contains(h.diagnose(), "fail GPUs: "+missing)

	h.NoError(fault.Clear())
	// The wait is the promise under test.
	time.Sleep(6 * time.Second)
	h.Equal(uuidsAt(1), h.seenBy(gpus("1")))
	probes := simgpu.Inits()
	h.Equal(uuidsAt(1), h.seenBy(gpus(uuidsAt(1)[0])))
	h.Equal(probes, simgpu.Inits())
}

func (h *host) cdiFileFollowsADroppedGPU() {
	var log buffer
	watcher := exec.Command("nvshim", "cdi", "generate", "--watch", "--output", cdiFile)
	watcher.Stderr = &log
	h.NoError(watcher.Start())
	defer func() { h.NoError(errors.Join(watcher.Process.Signal(unix.SIGTERM), watcher.Wait())) }()
	h.eventuallyPrints(&log, "wrote")
	h.NoError(simgpu.Drained.Set(1))
	h.must("nvshim", "probe")
	h.eventually("the file has lost the GPU", func() bool { return !strings.Contains(h.read(cdiFile), uuidsAt(1)[0]) })
	h.Equal(uuidsAt(3), h.seenBy(gpus("2")))
	h.Equal(uuidsAt(3), uuidsIn(h.sh("nvidia-smi -L", onStockShim(cdiDevice("2"))...)))
}

// isKept checks that the inventory is stored as complete.
func (h *host) isKept() {
	h.Helper()
	h.FileExists("/run/containerd-shim-nvidia/inventory.json")
}

func (h *host) excludedGPUIsNoFault() {
	h.NoError(simgpu.Exclude(1))
	h.Equal(uuidsAt(0, 2, 3), h.seenBy(gpus("all")))
	h.isKept()
	h.NotContains(h.containerdLog(), "level=warning msg=\"leaving")
	h.NotContains(h.diagnose(), "GPUs:")
	h.Contains(h.must("nvshim", "doctor"), "3, all answering, and 1 excluded")
}

// A node of a cluster in containers has only some of the machine's GPUs.
func (h *host) deniedGPUIsNoFault() {
	// Device rules of cgroup v2 also hold on a machine that has v1 beside it.
	hierarchy := "/sys/fs/cgroup"
	if cgroups.Mode() != cgroups.Unified {
		hierarchy += "/unified"
	}
	group, err := cgroup2.NewManager(hierarchy, "/confined", &cgroup2.Resources{Devices: []specs.LinuxDeviceCgroup{
		{Allow: true, Type: "c", Major: new(int64(-1)), Minor: new(int64(-1)), Access: "rwm"},
		{Type: "c", Major: new(int64(simgpu.Major)), Minor: new(int64(simgpu.GPUs()[1].Minor)), Access: "rw"},
	}})
	h.NoError(err)
	defer func() { h.NoError(group.Delete()) }()
	h.Contains(h.must("sh", "-c", "echo $$ >"+hierarchy+"/confined/cgroup.procs; nvshim doctor"), "3, all answering, and 1 excluded")
	h.isKept()
	h.Equal(uuidsAt(1), h.seenBy(gpus("1")), "outside that cgroup, its inventory does not count")
}

func (h *host) startsShareAPartialProbe() {
	h.NoError(errors.Join(simgpu.LostGPU.Set(1), simgpu.InitDelay.Set(600_000)))
	errs := make([]error, 10)
	var starts sync.WaitGroup
	for i := range errs {
		starts.Go(func() { _, errs[i] = ctrRun(gpus("0"), debianImage, fmt.Sprint("gpu", i), "true") })
	}
	h.awaitProbeWaiters(len(errs))
	h.NoError(simgpu.InitDelay.Clear())
	starts.Wait()
	h.Equal(make([]error, len(errs)), errs)
	h.Equal(1, simgpu.Inits())
}

// awaitProbeWaiters waits until this many shims have the probe's lock file open.
func (h *host) awaitProbeWaiters(count int) {
	h.Helper()
	h.eventually("all are waiting for the probe", func() bool {
		waiting := slices.DeleteFunc(pidsOf(node.Shim), func(pid int) bool {
			return !slices.Contains(descriptors(pid), "/run/containerd-shim-nvidia/probe.lock")
		})
		return len(waiting) == count && simgpu.Inits() > 0
	})
}

// watchReads returns a function that tells which of the files were read since its last call.
func (h *host) watchReads(files ...string) func() []string {
	h.Helper()
	events, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	h.NoError(err)
	h.Cleanup(func() { unix.Close(events) })
	watched := map[uint32]string{}
	for _, file := range files {
		watch, err := unix.InotifyAddWatch(events, file, unix.IN_ACCESS)
		h.NoError(err)
		watched[uint32(watch)] = file
	}
	return func() (read []string) {
		event := make([]byte, unix.SizeofInotifyEvent)
		for _, err := unix.Read(events, event); err == nil; _, err = unix.Read(events, event) {
			read = append(read, watched[binary.NativeEndian.Uint32(event)])
		}
		return read
	}
}

func (h *host) warmStartTakesNoLock() {
	locking, _ := filepath.Glob("/proc/driver/nvidia/gpus/*/information")
	locking = append(locking, "/proc/driver/nvidia/version", "/proc/driver/nvidia/params", "/proc/driver/nvidia-caps/mig-minors")
	h.NoError(simgpu.Partition(2, slice4g))
	for _, pattern := range []string{"mig/*", "gpu*/mig/gi*/access", "gpu*/mig/gi*/ci*/access"} {
		capabilities, _ := filepath.Glob("/proc/driver/nvidia/capabilities/" + pattern)
		h.NotEmpty(capabilities)
		locking = append(locking, capabilities...)
	}
	read := h.watchReads(locking...)
	h.sh("true", gpus("0"))
	h.Subset(read(), locking, "the probe reads them all")
	// The start that creates a capability's node first asks the driver whether it may.
	h.sh("true", gpus(managementDevice), sysAdmin)
	read()

	h.Contains(h.sh("cat /proc/driver/nvidia/params", gpus("1")), "ModifyDeviceFiles: 0")
	h.sh("true", gpus(managementDevice), sysAdmin)
	h.Empty(read())
	h.Equal(1, simgpu.Inits())

	_, p := h.startWatchingPlugin("--probe-interval=1h")
	defer p.stop()
	read()
	// The plugin checks the host twice a second.
	time.Sleep(1500 * time.Millisecond)
	h.Empty(read())
}

func (h *host) doctorSeesPersistenceAndFabric() {
	h.NoError(errors.Join(simgpu.NotPersistent.Set(3), simgpu.FabricState.Set(simgpu.FabricInProgress)))
	findings := h.diagnose()
	h.Contains(findings, "warn persistence mode: it is off for GPU 3")
	h.Regexp("fail fabric: CUDA cannot start, because GPU 0 is waiting for the fabric manager => .*nvidia-fabricmanager", findings)
	h.NoError(simgpu.FabricState.Set(simgpu.FabricCompleted))
	h.Regexp("ok +fabric +the GPUs have joined it", h.must("nvshim", "doctor"))
}
