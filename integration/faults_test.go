//go:build integration

package integration

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const exit42OnTerm = `trap "exit 42" TERM; : >/tmp/ready; while sleep 0.02; do :; done`

func (h *host) startExiting42OnTerm(t task) containerd.Task {
	h.Helper()
	t.script = exit42OnTerm
	running := h.start(t)
	h.eventually("the trap is set", func() bool {
		_, err := os.Stat(fmt.Sprintf("/proc/%d/root/tmp/ready", running.Pid()))
		return err == nil
	})
	return running
}

func (h *host) creating(ctx context.Context, t task) func() error {
	return func() error {
		_, err := h.tryCreate(ctx, t)
		return err
	}
}

func TestAnExitWhileContainerdIsAwayIsNotLost(t *testing.T) {
	onPlainHost(t, func(h *host) {
		running := h.startExiting42OnTerm(task{id: "c"})
		h.daemon.Kill()
		h.NoError(unix.Kill(int(running.Pid()), unix.SIGTERM))
		h.eventually("init is reaped", func() bool { return parentOf(int(running.Pid())) == 0 })

		h.startContainerd(node.WithoutCRI)
		h.Equal(containerd.Stopped, h.status(running))
		h.Equal(42, h.finish(running))
	})
}

func TestContainerdKilledDuringCreateLeavesNothing(t *testing.T) {
	onGPUHost(t, func(h *host) {
		result, release := h.wrapRunc(node.Runc).holdDuring("create", h.creating(h.ctx, task{id: "c", spec: withGPUs("0")}))
		h.daemon.Kill()
		h.Error(<-result)
		release()
		h.eventually("the shim ends by itself", func() bool { return len(pidsOf(node.Shim)) == 0 })
		h.startContainerd(node.WithoutCRI)
		h.nothingLeft()
	})
}

func TestACancelledCreateLeavesNothing(t *testing.T) {
	onGPUHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		cancelled := func(id string, whileHeld func()) {
			ctx, cancel := context.WithCancel(h.ctx)
			result, release := runc.holdDuring("create", h.creating(ctx, task{id: id, spec: withGPUs("0")}))
			cancel()
			h.Error(<-result)
			whileHeld()
			release()
			h.nothingLeft()
		}
		cancelled("soon", func() {})
		cancelled("late", func() {
			// By then containerd has given up on the shim and removed the bundle.
			h.eventually("the bundle is gone", func() bool {
				_, err := os.Stat(bundles + "/late")
				return err != nil
			})
		})

		h.NoError(simgpu.LoadModule(simgpu.Version))
		h.NoError(simgpu.InitDelay.Set(600_000))
		ctx, cancel := context.WithCancel(h.ctx)
		inits := simgpu.Inits()
		result := make(chan error)
		go func() { result <- h.creating(ctx, task{id: "probing", spec: withGPUs("0")})() }()
		h.eventually("the probe runs", func() bool { return simgpu.Inits() > inits })
		cancel()
		h.Error(<-result)
		h.nothingLeft()
	})
}

func TestACancelledDeleteCanBeRetried(t *testing.T) {
	onPlainHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		for _, retryAtOnce := range []bool{true, false} {
			id := fmt.Sprint("retry-at-once-", retryAtOnce)
			stopped := h.start(task{id: id, script: "exit 3"})
			h.wait(stopped)

			ctx, cancel := context.WithCancel(h.ctx)
			result, release := runc.holdDuring("delete", func() error {
				_, err := stopped.Delete(ctx)
				return err
			})
			cancel()
			h.Error(<-result)
			h.Equal(containerd.Stopped, h.status(stopped))
			if retryAtOnce {
				time.AfterFunc(100*time.Millisecond, release)
			} else {
				events := h.recordEvents()
				release()
				events.through("delete " + id)
			}
			h.Equal(3, h.finish(stopped))
			h.nothingLeft()
		}
		h.Len(runc.calls("delete"), 2, "one runc delete for each container")
	})
}

func TestAKilledShimIsCleanedUpAfter(t *testing.T) {
	onGPUHost(t, func(h *host) {
		events := h.recordEvents()
		running := h.start(task{id: "running", spec: append(withGPUs("0"), inPod())})
		h.wait(h.start(task{id: "exited", script: "exit 42", spec: []oci.SpecOpts{inPod()}}))
		events.through("exit exited 42")

		h.NoError(unix.Kill(shimOf(running), unix.SIGKILL))
		h.Contains(events.through("delete running"), "exit running 137")
		h.NotContains(events.through("delete exited"), "exit exited 137")
		h.nothingLeft()
	})
}

func TestAKilledShimIsCleanedUpAfterWithoutAUsableRecord(t *testing.T) {
	for _, c := range []struct {
		name  string
		spoil func(path string) error
	}{
		{"the record is missing", os.Remove},
		{"the record is cut short", func(path string) error { return os.Truncate(path, 10) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			onPlainHost(t, func(h *host) {
				running := h.start(task{id: "c"})
				h.NoError(c.spoil(bundles + "/c/task.json"))
				h.NoError(unix.Kill(shimOf(running), unix.SIGKILL))
				h.nothingLeft()
				h.eventuallyLogged("trying the default OCI runtime")
			})
		})
	}
}

func TestAShimKilledDuringCreateIsCleanedUpAfter(t *testing.T) {
	onPlainHost(t, func(h *host) {
		result, release := h.wrapRunc(node.Runc).holdDuring("create", h.creating(h.ctx, task{id: "c"}))
		h.NoError(unix.Kill(slices.Min(pidsOf(node.Shim)), unix.SIGKILL))
		h.Error(<-result)
		release()
		h.nothingLeft()
	})
}

func TestAShimKilledWhileContainerdIsAwayIsCleanedUpAfter(t *testing.T) {
	onPlainHost(t, func(h *host) {
		running := h.start(task{id: "c"})
		h.daemon.Kill()
		h.NoError(unix.Kill(shimOf(running), unix.SIGKILL))
		h.startContainerd(node.WithoutCRI)
		h.nothingLeft()
	})
}

func TestFailuresOfRuncAreReportedAndSurvived(t *testing.T) {
	onPlainHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		mend := runc.fail("create")
		h.Contains(h.refused(debianImage, "c", "true"), "OCI runtime create failed")
		mend()

		running := h.create(task{id: "c"})
		for _, step := range []struct {
			verb string
			call func() error
		}{
			{"start", func() error { return running.Start(h.ctx) }},
			{"kill", func() error { return running.Kill(h.ctx, unix.SIGCONT, containerd.WithKillAll) }},
			{"delete", func() error {
				_ = running.Kill(h.ctx, unix.SIGKILL) // the second time, it is dead already
				h.wait(running)
				_, err := running.Delete(h.ctx)
				return err
			}},
		} {
			mend := runc.fail(step.verb)
			h.ErrorContains(step.call(), step.verb+" was told to fail")
			mend()
			h.NoError(step.call(), "%s, the second time", step.verb)
		}
		h.removeContainers()

		h.NoError(os.Remove(node.Runc))
		h.Contains(h.refused("--runtime-config-path", h.optionsFile(`BinaryName = "no-such-runc"`), debianImage, "c", "true"),
			"executable file not found in $PATH: install runc on containerd's PATH, or name it in the BinaryName option")
	})
}

func TestASlowRuncHoldsUpNoOtherCall(t *testing.T) {
	onPlainHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		running := h.start(task{id: "running", spec: []oci.SpecOpts{inPod()}})

		created, release := runc.holdDuring("create", h.creating(h.ctx, task{id: "slow", spec: []oci.SpecOpts{inPod()}}))
		h.Equal(containerd.Running, h.status(running))
		h.Equal("served\n", h.exec(running, "echo served"))
		release()
		h.NoError(<-created)

		slow, err := running.Exec(h.ctx, "slow", shellProcess("true"), cio.NullIO)
		h.NoError(err)
		started, release := runc.holdDuring("exec", func() error { return slow.Start(h.ctx) })
		h.Equal(containerd.Created, h.status(slow))
		h.NoError(running.Kill(h.ctx, unix.SIGKILL))
		h.Equal(137, h.wait(running))
		h.Error(<-started)
		release()
	})
}

func TestAnExecThatStartsTooLateIsKilled(t *testing.T) {
	onPlainHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		running := h.start(task{id: "c"})
		// An exec may have the container's id.
		late, err := running.Exec(h.ctx, "c", shellProcess("exec sleep 1234"), cio.NullIO)
		h.NoError(err)
		ctx, cancel := context.WithTimeout(h.ctx, 2*time.Second)
		defer cancel()
		started, release := runc.holdDuring("exec", func() error { return late.Start(ctx) })
		h.Error(<-started)
		release()
		h.wait(late)
		_, err = late.Delete(h.ctx)
		h.NoError(err)
		h.eventually("the process is gone", func() bool { return len(pidsOf("sleep 1234")) == 0 })
	})
}

func TestAShimThatStallsThroughARestartEndsByItself(t *testing.T) {
	onPlainHost(t, func(h *host) {
		shim := shimOf(h.start(task{id: "c"}))
		h.daemon.Kill()
		h.NoError(unix.Kill(shim, unix.SIGSTOP))
		h.startContainerd(node.WithoutCRI)
		h.eventually("containerd has given up", func() bool {
			_, err := os.Stat(bundles + "/c")
			return err != nil
		})
		h.NoError(unix.Kill(shim, unix.SIGCONT))
		h.nothingLeft()
	})
}

func TestAFullStateDiskFailsCleanlyAndLosesNoExit(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.smi("0")
		h.NoError(sandbox.Mount("", "/run", "", unix.MS_REMOUNT, "size=1m"))
		leaveFree := func(pages int) {
			_ = os.WriteFile("/run/filler", make([]byte, 1<<20), 0o600) // ends in ENOSPC
			info, err := os.Stat("/run/filler")
			h.NoError(err)
			h.NoError(os.Truncate("/run/filler", info.Size()-int64(pages*os.Getpagesize())))
		}

		// Each step of the start is the one that finds the disk full, in turn.
		var failures string
		for pages := 0; ; pages++ {
			leaveFree(pages)
			output, err := ctrRun(gpus("0"), debianImage, "c", "true")
			h.nothingLeft()
			if err == nil {
				break
			}
			h.Less(pages, 64, output)
			failures += output
			h.removeContainers()
		}
		h.Contains(failures, "make room in containerd's state directory")

		leaveFree(64)
		running := h.startExiting42OnTerm(task{id: "c"})
		leaveFree(0)
		h.NoError(running.Kill(h.ctx, unix.SIGTERM))
		h.Equal(42, h.finish(running))
	})
}

func TestInitsExitComesOnceAndLastAmongRacingExecs(t *testing.T) {
	for name, spec := range map[string][]oci.SpecOpts{"own PID namespace": nil, "shared PID namespace": {oci.WithHostNamespace(specs.PIDNamespace)}} {
		t.Run(name, func(t *testing.T) {
			onPlainHost(t, func(h *host) {
				const execs, workers = 500, 10
				events := h.recordEvents()
				running := h.start(task{id: "c", spec: spec})

				errs := make([]error, workers)
				var all sync.WaitGroup
				for worker := range workers {
					all.Go(func() {
						for i := worker; i < execs && errs[worker] == nil; i += workers {
							errs[worker] = h.raceExec(running, i, i == execs/2)
						}
					})
				}
				all.Wait()
				h.Equal(make([]error, workers), errs)
				h.Equal(containerd.Stopped, h.status(running))
				h.Equal(137, h.finish(running))

				log := events.through("delete c")
				h.Equal([]string{"exit c 137", "delete c"}, log[slices.Index(log, "exit c 137"):])
				text := "\n" + strings.Join(log, "\n")
				h.Greater(strings.Count(text, "\nexec-started "), execs/4)
				h.Equal(strings.Count(text, "\nexec-started "), strings.Count(text, "\nexit c/"))
			})
		})
	}
}

// raceExec runs one short exec, of which every fifth cannot start. Only a wait that
// does not return is an error.
func (h *host) raceExec(running containerd.Task, i int, killInit bool) error {
	if killInit {
		return running.Kill(h.ctx, unix.SIGKILL)
	}
	process := shellProcess("true")
	if i%5 == 1 {
		process.Args = []string{"nonesuch"}
	}
	p, refusal := running.Exec(h.ctx, fmt.Sprint(i), process, cio.NullIO)
	if refusal != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(h.ctx, patience)
	defer cancel()
	exited, err := p.Wait(ctx)
	if err != nil {
		return err
	}
	_ = p.Start(ctx)
	if err := (<-exited).Error(); err != nil {
		return err
	}
	_, err = p.Delete(ctx)
	return err
}

var earlierRelease = flag.String("earlier", "", "folder with the programs to upgrade from; by default, this build's")

func TestARunningShimOutlivesItsBinary(t *testing.T) {
	earlier := cmp.Or(*earlierRelease, programs.Product)
	onHost(t, hostConfig{sandbox: sandbox.Config{Shared: []string{earlier}}}, func(h *host) {
		install := func(folder string) {
			for _, program := range []string{node.Shim, node.Nvshim} {
				h.NoError(shell.Copy(program, filepath.Join(folder, filepath.Base(program))))
			}
		}
		install(earlier)
		kept := h.start(task{id: "kept", spec: []oci.SpecOpts{inPod()}})
		doomed := h.start(task{id: "doomed", spec: withGPUs("0")})
		install(programs.Product)
		exe, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", shimOf(kept)))
		h.NoError(err)
		h.Equal(node.Shim+" (deleted)", exe)

		// The new binary is `start`, the hook and `delete` for the old daemons.
		joined := h.start(task{id: "joined", spec: append(withGPUs("1"), inPod())})
		h.Equal(shimOf(kept), shimOf(joined))
		h.Contains(h.exec(joined, "nvidia-smi"), simgpu.GPUs()[1].UUID)
		h.Contains(h.must("nvshim", "ps"), "doomed")

		// An old daemon may not recognise the new CDI file. It must not add GPUs to the file's.
		h.generateCDI(cdiFile)
		throughCDI := []oci.SpecOpts{inPod(), cdiopts.WithCDIDevices("nvidia.com/gpu=1")}
		h.Equal("nvidia3\n", h.exec(h.start(task{id: "cdi", spec: throughCDI}), listGPUNodes))
		both, err := h.tryCreate(h.ctx, task{id: "both", spec: append(throughCDI, withGPUs("all")...)})
		if err == nil {
			h.NoError(both.Start(h.ctx))
			h.Equal("nvidia3\n", h.exec(both, listGPUNodes))
		} else {
			h.NotEmpty(*earlierRelease, err.Error())
			h.ErrorContains(err, "recreate the pod")
		}

		events := h.recordEvents()
		h.NoError(unix.Kill(shimOf(doomed), unix.SIGKILL))
		events.through("delete doomed")
	})
}

func TestFailuresLeakNoDescriptorInAPodsShim(t *testing.T) {
	onGPUHost(t, func(h *host) {
		running := h.start(task{id: "pause", spec: []oci.SpecOpts{inPod()}})
		h.exec(running, "true")
		shim := shimOf(running)
		before := len(descriptors(shim))

		var output buffer
		streams := cio.WithStreams(strings.NewReader(""), &output, &output)
		missing := shellProcess("")
		missing.Args = []string{"nonesuch"}
		for i, io := range []cio.Creator{cio.NewCreator(streams), cio.NewCreator(streams, cio.WithTerminal), cio.LogFile(h.TempDir() + "/log"), cio.BinaryIO("/nonesuch", nil), cio.LogURI(h.uri("binary-v2:///bin/false"))} {
			member := task{id: fmt.Sprint("member", i), spec: append(withGPUs("0"), inPod(), oci.WithProcessArgs("nonesuch")), io: io}
			if i == 1 {
				member.spec = append(member.spec, oci.WithTTY)
			}
			h.Error(h.creating(h.ctx, member)())

			p, err := running.Exec(h.ctx, nextExecID(), missing, io)
			h.NoError(err)
			h.Error(p.Start(h.ctx))
			_, err = p.Delete(h.ctx)
			h.NoError(err)
		}
		terminal := cio.NewCreator(streams, cio.WithTerminal)
		h.finish(h.start(task{id: "terminal", script: "true", spec: []oci.SpecOpts{inPod(), oci.WithTTY}, io: terminal}))
		h.finish(h.startExec(running, shellProcess("true"), terminal))
		h.eventually("the descriptors are closed", func() bool { return len(descriptors(shim)) <= before })
	})
}
