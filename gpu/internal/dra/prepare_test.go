package dra

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/internal/claim"
)

func TestAClaimsFileHasTheHostsPaths(t *testing.T) {
	gpus := gpusWithMinors(1, 0)
	gpus[1] = withMIG(gpus[1], 3, 5)
	b := newBed(t, claim.Options{}, gpus)
	admin := claim.Result{Device: "gpu-1", Admin: true}
	names, err := b.Prepare(t.Context(), claimOf("a", whole("gpu-1"), whole("gpu-0-mig-1g2gb-19-5"), admin))
	require.NoError(t, err)
	require.Equal(t, []string{cdiKind + "=a-gpu-1", cdiKind + "=a-gpu-0-mig-1g2gb-19-5", cdiKind + "=a-gpu-1"}, names)
	require.Equal(t, map[string][]string{
		"a-gpu-1":                {"/dev/nvidia1"},
		"a-gpu-0-mig-1g2gb-19-5": {"/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap10", "/dev/nvidia-caps/nvidia-cap11"},
	}, b.deviceEdits("a"))
	content, err := os.ReadFile(b.cdiPath("a"))
	require.NoError(t, err)
	for _, text := range []string{`"hostPath":"/host/view"`, `"path":"/host/bin/containerd-shim-nvidia-v2"`, "-claimed-node=/dev/nvidia1", "-claim=a", "NVIDIA_VISIBLE_DEVICES=void"} {
		require.Contains(t, string(content), text)
	}
}

func TestOnlyAPartOfAGPUIsLimited(t *testing.T) {
	notPersistent := gpusWithMinors(0)
	notPersistent[0].Persistent = new(false)
	sharing, lenient := claim.Options{Sharing: true}, claim.Options{Sharing: true, SchedulingOnly: true}
	for _, c := range []struct {
		name    string
		options claim.Options
		gpus    []device.GPU
		result  claim.Result
		limited bool
	}{
		{"a part has a limit", sharing, gpusWithMinors(0), share("gpu-0", 4), true},
		{"the fallback does not weaken a GPU that can enforce", lenient, gpusWithMinors(0), share("gpu-0", 4), true},
		{"all of the memory needs none", sharing, gpusWithMinors(0), share("gpu-0", 16), false},
		{"admin access has none", sharing, gpusWithMinors(0), claim.Result{Device: "gpu-0", ShareID: "s", ShareBytes: gibibyte, Admin: true}, false},
		{"the operator has chosen scheduling only", lenient, []device.GPU{withMIG(gpusWithMinors(0)[0], 0)}, share("gpu-0-mig-1g2gb-19-0", 1), false},
		{"persistence mode that is off is no reason to fall back", lenient, notPersistent, share("gpu-0", 4), true},
		{"a GPU that can no longer enforce leaves the refusal to the hook", sharing, notPersistent, share("gpu-0", 4), true},
		{"a part from before sharing was turned off keeps its limit", claim.Options{}, gpusWithMinors(0), share("gpu-0", 4), true},
	} {
		t.Run(c.name, func(t *testing.T) {
			b := newBed(t, c.options, c.gpus)
			require.NoError(t, b.try("a", c.result))
			edits := strings.Join(b.deviceEdits("a")["a-"+c.result.Device+"-"+c.result.ShareID], " ")
			if c.limited {
				require.Equal(t, "/dev/nvidia0 /host/bin/nvshim nvidia-limit-memory --nvml=/host/view/lib/nvml --share="+uuidOf("GPU", 0)+",4294967296,a/share4", edits)
			} else {
				require.Regexp(t, `^/dev/nvidia0( /dev/\S+)*$`, edits)
			}
		})
	}
}

func TestAnEnforcedShareIsNeverDowngraded(t *testing.T) {
	b := newBed(t, claim.Options{Sharing: true, SchedulingOnly: true}, gpusWithMinors(0))
	require.NoError(t, b.try("a", share("gpu-0", 4)))
	notPersistent := gpusWithMinors(0)
	notPersistent[0].Persistent = new(false)
	require.Contains(t, b.probe(notPersistent).Warnings[0], "gpu-0 is offered whole")
	require.Equal(t, []string{"gpu-0:none"}, b.offered())

	b.reboot(gpusWithMinors(0))
	b.withOldDriver()
	require.Equal(t, []string{"gpu-0:scheduling-only"}, b.offered())
	require.NoError(t, b.try("a", share("gpu-0", 4)))
	require.Contains(t, b.deviceEdits("a")["a-gpu-0-share4"], "/host/bin/nvshim")
}

func TestAHeldDeviceIsNotGivenOutAgain(t *testing.T) {
	admin := claim.Result{Device: "gpu-0", Admin: true}
	for _, c := range []struct {
		name        string
		first, next claim.Result
		fits        bool
	}{
		{"a whole GPU", whole("gpu-0"), whole("gpu-0"), false},
		{"another GPU", whole("gpu-0"), whole("gpu-1"), true},
		{"a share of a GPU that is held whole", whole("gpu-0"), share("gpu-0", 1), false},
		{"all of a GPU that has a share", share("gpu-0", 1), whole("gpu-0"), false},
		{"shares that fill the GPU", share("gpu-0", 12), share("gpu-0", 4), true},
		{"shares that exceed it", share("gpu-0", 12), share("gpu-0", 5), false},
		{"admin access to a held GPU", whole("gpu-0"), admin, true},
		{"a GPU that an admin watches", admin, whole("gpu-0"), true},
		{"a MIG device beside another", whole("gpu-2-mig-1g2gb-19-0"), whole("gpu-2-mig-1g2gb-19-1"), true},
	} {
		t.Run(c.name, func(t *testing.T) {
			gpus := gpusWithMinors(0, 1, 2)
			gpus[2] = withMIG(gpus[2], 0, 1)
			b := newBed(t, claim.Options{Sharing: true}, gpus)
			require.NoError(t, b.try("first", c.first))
			b.restart()
			b.probe(gpus)
			if !c.fits {
				require.ErrorContains(t, b.try("next", c.next), "gpu-0 is still held by the claim default/first")
				require.NoFileExists(t, b.cdiPath("next"))
				require.NoError(t, b.Unprepare("first"))
			}
			require.NoError(t, b.try("next", c.next))
		})
	}
}

func TestAnUnpreparedClaimKeepsItsDevicesWhileAContainerHasThem(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0))
	require.NoError(t, b.try("dying", whole("gpu-0")))
	cgroup := b.config.Cgroups + "/kubepods/pod1/container"
	require.NoError(t, os.MkdirAll(cgroup, 0o755))
	require.NoError(t, unix.Setxattr(cgroup, "user.nvshim.claim.dying", []byte("1"), 0))
	require.NoError(t, b.Unprepare("dying"))
	b.restart()
	b.probe(gpusWithMinors(0))
	require.Equal(t, []string{"dying.claim.json", numbersFile}, b.files())
	require.ErrorContains(t, b.try("next", whole("gpu-0")), "still held by the claim default/dying")

	require.NoError(t, os.Remove(cgroup))
	b.Update(b.observed)
	require.Equal(t, []string{numbersFile}, b.files())
	require.NoError(t, b.try("next", whole("gpu-0")))

	require.NoError(t, os.RemoveAll(b.config.Cgroups))
	require.ErrorContains(t, b.Unprepare("next"), "--host-cgroups")
	require.FileExists(t, b.config.Records.Path("next"))
}

func TestAWholeGPUOverlapsItsMIGDevices(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0))
	require.NoError(t, b.try("a", whole("gpu-0")))
	b.probe([]device.GPU{withMIG(gpusWithMinors(0)[0], 0)})
	require.ErrorContains(t, b.try("b", whole("gpu-0-mig-1g2gb-19-0")), "still held by the claim default/a")
}

func TestAClaimThatIsAllocatedAnewKeepsItsOldDevice(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0, 1))
	require.NoError(t, b.try("a", whole("gpu-0")))
	require.NoError(t, b.try("a", whole("gpu-1")))
	require.Equal(t, map[string][]string{"a-gpu-1": {"/dev/nvidia1"}}, b.deviceEdits("a"))
	require.ErrorContains(t, b.try("b", whole("gpu-0")), "still held")
}

func TestPrepareWaitsForTheProbeAndForTheHolder(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0))
	require.NoError(t, b.try("dying", whole("gpu-0")))
	b.restart()
	done := make(chan error, 1)
	go func() {
		_, err := b.Prepare(t.Context(), claimOf("next", whole("gpu-0")))
		done <- err
	}()
	b.probe(gpusWithMinors(0))
	require.Never(t, func() bool { return len(done) > 0 }, 50*time.Millisecond, time.Millisecond)
	require.NoError(t, b.Unprepare("dying"))
	require.NoError(t, <-done)
}

func TestPrepareDoesNotUseAnInventoryThatIsOutOfDate(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0))
	fixture.File(t, string(b.config.Root)+"/proc/driver/nvidia/gpus/0000:07:00.0/information", "Device Minor: \t 1\n")
	require.ErrorContains(t, b.try("a", whole("gpu-0")), "the next probe has not ended")
}

// Each case leaves the files as a driver would that was killed at that step.
func TestAKillAtAnyStepIsRepaired(t *testing.T) {
	for _, c := range []struct {
		name string
		kill func(b *bed)
	}{
		{"while writing the record", func(b *bed) {
			require.NoError(b, b.Unprepare("a"))
			fixture.File(b, string(b.config.Records)+"/.tmp-a.claim.json123", "{")
		}},
		{"between the record and the CDI file", func(b *bed) { require.NoError(b, os.Remove(b.cdiPath("a"))) }},
		{"while writing the CDI file", func(b *bed) {
			require.NoError(b, os.Rename(b.cdiPath("a"), b.config.CDIFolder+"/.tmp-nvshim-claim-a.json123"))
		}},
		{"before the answer", func(*bed) {}},
	} {
		for _, preparesAgain := range []bool{true, false} {
			t.Run(fmt.Sprint(c.name, ", prepared again: ", preparesAgain), func(t *testing.T) {
				b := newBed(t, claim.Options{}, gpusWithMinors(0))
				require.NoError(t, b.try("a", whole("gpu-0")))
				c.kill(b)
				b.restart()
				if preparesAgain {
					b.probe(gpusWithMinors(0))
					require.NoError(t, b.try("a", whole("gpu-0")))
					require.Equal(t, []string{"a.claim.json", numbersFile, "nvshim-claim-a.json"}, b.files())
				}
				require.NoError(t, b.Unprepare("a"))
				require.NoError(t, b.Unprepare("a"))
				require.Equal(t, []string{numbersFile}, b.files())
			})
		}
	}
}

func TestAClaimKeepsItsGPUAcrossAReboot(t *testing.T) {
	b := newBed(t, claim.Options{}, gpusWithMinors(0, 1))
	require.NoError(t, b.try("a", whole("gpu-0")))
	require.NoError(t, b.try("deleted", whole("gpu-1")))
	b.reboot(gpusWithMinors(1, 0))
	require.NoError(t, b.try("a", whole("gpu-0")))
	require.Equal(t, map[string][]string{"a-gpu-0": {"/dev/nvidia1"}}, b.deviceEdits("a"))
	require.NoError(t, b.try("new", whole("gpu-1")), "no container of the earlier boot holds it")
	require.Equal(t, map[string][]string{"new-gpu-1": {"/dev/nvidia0"}}, b.deviceEdits("new"))

	require.NoError(t, b.Sweep(func(claim.Ref) bool { return false }))
	require.FileExists(t, b.config.Records.Path("deleted"))
	require.NoError(t, b.Sweep(func(claim.Ref) bool { return true }))
	require.Equal(t, []string{"a.claim.json", "new.claim.json", numbersFile, "nvshim-claim-a.json", "nvshim-claim-new.json"}, b.files())

	replaced := gpusWithMinors(0, 1)
	replaced[0].UUID = uuidOf("GPU", 9)
	b.reboot(replaced)
	require.Equal(t, []string{"gpu-1:none", "gpu-2:none"}, b.offered())
	require.ErrorContains(t, b.try("a", whole("gpu-0")), `"gpu-0" is no longer a usable device`)
}

func TestAClaimsFileFollowsItsMIGDevice(t *testing.T) {
	gpu := gpusWithMinors(0)[0]
	b := newBed(t, claim.Options{}, []device.GPU{withMIG(gpu, 3)})
	require.NoError(t, b.try("a", whole("gpu-0-mig-1g2gb-19-3")))
	b.probe([]device.GPU{withMIG(gpu, 5)})
	require.NoFileExists(t, b.cdiPath("a"), "its nodes are now another device's")
	b.probe([]device.GPU{withMIG(gpu, 5, 3)})
	require.Contains(t, b.deviceEdits("a")["a-gpu-0-mig-1g2gb-19-3"], "/dev/nvidia-caps/nvidia-cap10")
}

func TestAFaultStopsOnlyNewClaims(t *testing.T) {
	b := newBed(t, claim.Options{Sharing: true}, gpusWithMinors(0))
	require.NoError(t, b.try("running", share("gpu-0", 1)))
	b.observed.Faults = map[string]string{uuidOf("GPU", 0): "Xid 79"}
	require.Equal(t, "79", b.Update(b.observed).Devices[0].Xid)
	require.NoError(t, b.try("running", share("gpu-0", 1)))
	require.ErrorContains(t, b.try("new", share("gpu-0", 2)), "gpu-0 is unhealthy (Xid 79)")
	tolerant := share("gpu-0", 2)
	tolerant.ToleratesFault = true
	require.NoError(t, b.try("new", tolerant))
}

func TestAnUnreadableRecordStopsNewClaimsUntilItIsUnprepared(t *testing.T) {
	for _, c := range []struct{ content, cause string }{
		{"", "unexpected end"},
		{`{"format": 2, "holdings": {}}`, "the format 2 of a newer release"},
		{`{"format": 1, "uid": "other"}`, "not the record of that claim"},
	} {
		t.Run(c.cause, func(t *testing.T) {
			b := newBed(t, claim.Options{}, gpusWithMinors(0))
			fixture.File(t, b.config.Records.Path("bad"), c.content)
			require.Contains(t, b.Update(b.observed).Devices[0].Fault, c.cause)
			require.ErrorContains(t, b.try("a", whole("gpu-0")), c.cause)
			require.NoError(t, b.Unprepare("bad"))
			b.Update(b.observed)
			require.NoError(t, b.try("a", whole("gpu-0")))
		})
	}
}

func TestBadClaimsLeaveNothingBehind(t *testing.T) {
	b := newBed(t, claim.Options{Sharing: true}, gpusWithMinors(0))
	require.ErrorContains(t, b.try("../a", whole("gpu-0")), "not the UID of a claim")
	require.ErrorContains(t, b.Unprepare("../a"), "not the UID of a claim")
	require.ErrorContains(t, b.try("a", whole("gpu-0"), whole("gpu-7")), "no longer a usable device")
	require.ErrorContains(t, b.try("a", share("gpu-0", 0)), "has no memory")
	require.Equal(t, []string{numbersFile}, b.files())
}

// The node has 8 GPUs and 100 other claims. Each round prepares a new claim, and so writes both files.
func BenchmarkPrepare(bench *testing.B) {
	b := newBed(bench, claim.Options{Sharing: true}, gpusWithMinors(0, 1, 2, 3, 4, 5, 6, 7))
	for i := range 100 {
		require.NoError(b, b.try(fmt.Sprint("other", i), share(gpuName(i%8), 1)))
	}
	for bench.Loop() {
		require.NoError(b, b.try("a", share("gpu-0", 2)))
		bench.StopTimer()
		require.NoError(b, b.Unprepare("a"))
		bench.StartTimer()
	}
}
