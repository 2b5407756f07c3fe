// Package gpucheck checks that containers work with the host's GPUs. It writes a report that
// can be attached to a bug, and a capture of the host's facts. It changes no GPU setting.
//
// A faulty driver can leave a thread stuck in the kernel, and a process with such
// a thread cannot even exit. So the process that writes the results never touches
// the driver. It runs each phase as a child, and records the child's messages.
package gpucheck

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/sandbox"
)

// PhaseFlag names the flag with which Run re-executes the program. The program must define
// this flag, and pass its value to RunPhase.
const PhaseFlag = "phase"

// ErrNoGPU means that the machine has no GPU to check. The capture was still written.
var ErrNoGPU = errors.New("this machine has no NVIDIA GPU with a loaded driver")

// stopGrace is how long a phase gets to clean up after it was told to stop.
const stopGrace = 20 * time.Second

// Options say what to run, where, and for how long.
type Options struct {
	// Folder is the absolute path of the folder with the programs and the files that Pack
	// wrote.
	Folder string
	// Output is the folder for the report and the capture.
	Output    string
	NoSandbox bool
	// Limit is the time limit for the whole run, and StepLimit for one ordinary step.
	Limit, StepLimit time.Duration
}

type phase string

const (
	// hostPhase leaves the machine as it is, so it needs no sandbox.
	hostPhase      phase = "host"
	containerPhase phase = "container"
)

// job is what a child is asked to do.
type job struct {
	Phase     phase
	Folder    string
	StepLimit time.Duration
	Deadline  time.Time
	Sandboxed bool
	// Findings are the results of the host phase, for use in the container phase.
	Findings findings
}

// Run runs all checks, and prints the report as it grows. It returns an error if any check
// fails.
func Run(ctx context.Context, options Options, out io.Writer) error {
	r, err := newResults(options.Output, out)
	if err != nil {
		return err
	}
	j := job{Phase: hostPhase, Folder: options.Folder, StepLimit: options.StepLimit, Deadline: time.Now().Add(options.Limit)}
	// A phase stops by itself at j.Deadline. This later deadline is for a phase that is
	// stuck.
	ctx, cancel := context.WithDeadline(ctx, j.Deadline.Add(stopGrace))
	defer cancel()

	r.supervise(ctx, "the checks on the host run to their end", j, runChild)
	j.Phase, j.Findings, j.Sandboxed = containerPhase, r.findings, !options.NoSandbox
	switch {
	case r.findings.NoGPU:
		return cmp.Or(r.close("This machine has no NVIDIA GPU with a loaded driver, so nothing was checked."), ErrNoGPU)
	case ctx.Err() != nil || time.Now().After(j.Deadline):
		r.record(capture.Step{Claim: "containers are checked", Verdict: capture.Fail, Detail: "the run was cut short"}, nil)
	case options.NoSandbox:
		r.print("\nRunning without a sandbox. This mode is meant for throw-away machines, because files may be left in /dev, /etc, /run and /var/lib.")
		r.supervise(ctx, "the checks of containers run to their end", j, runChild)
	default:
		r.print("\nIn a sandbox:")
		began := r.supervise(ctx, "the sandbox is built, and the checks in it run to their end", j, j.runInSandbox)
		if !began {
			r.print("No container was started. On a throw-away machine, you can pass --no-sandbox to run the containers without the sandbox.")
		}
	}
	if err := r.close(r.summary()); err != nil {
		return err
	}
	if failed := r.count(capture.Fail); failed > 0 {
		return fmt.Errorf("checks that failed: %d", failed)
	}
	return nil
}

// RunPhase is the child's side of Run. It writes its messages to out.
func RunPhase(ctx context.Context, encodedJob string, out io.Writer) error {
	var j job
	if err := json.Unmarshal([]byte(encodedJob), &j); err != nil {
		return fmt.Errorf("decode the phase's job: %w", err)
	}
	ctx, cancel := context.WithDeadline(ctx, j.Deadline)
	defer cancel()
	r := &runner{ctx: ctx, job: j, sender: &sender{encoder: json.NewEncoder(out)}}
	switch j.Phase {
	case hostPhase:
		checkHost(r)
	case containerPhase:
		checkContainers(r)
	default:
		return fmt.Errorf("unknown phase %q", j.Phase)
	}
	r.undoAll()
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("the run was cut short: %w", context.Cause(ctx))
	}
	return nil
}

// launcher re-executes this program with args, and stops the child when ctx ends.
type launcher func(ctx context.Context, args []string, output io.Writer) error

func runChild(ctx context.Context, args []string, output io.Writer) error {
	cmd := exec.CommandContext(ctx, "/proc/self/exe", args...)
	cmd.Stdout, cmd.Stderr = output, output
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	return cmd.Run()
}

func (j job) runInSandbox(ctx context.Context, args []string, output io.Writer) error {
	if os.Geteuid() != 0 {
		return errors.New("the checks need root: run this with sudo")
	}
	config := sandbox.Config{Shared: slices.Concat(j.Findings.Mounts, []string{j.Folder}), Devices: j.Findings.Nodes, KernelMounts: true, ShowMachine: true}
	return sandbox.Run(ctx, config, args, output)
}
