package inventory

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/driver"
	"nvshim/internal/problem"
)

// WorkerFlag turns `nvshim probe` into the child that loads NVML. The child
// reads a Job on stdin and writes a report to reportFD, where nothing that the
// driver's libraries print can get mixed into it.
const WorkerFlag = "worker"

const (
	// The child inherits the probe lock. If the child hangs in the kernel, where no signal can
	// end it, it keeps the lock. That stops further probes from hanging in the same way.
	lockFD   = 3
	reportFD = 4

	// warningPrefix begins each line of the child's stderr that holds a warning, as a Problem in
	// JSON. Warnings are not sent in the report, because they would be lost if the child crashed.
	warningPrefix = "nvshim: warning: "

	// killGrace is how long the parent waits for a killed child to exit.
	killGrace = time.Second
)

// Job is what the child is asked to do.
type Job struct {
	Format      int              `json:"format"`
	Locations   driver.Locations `json:"locations"`
	LoadModules bool             `json:"loadModules"`
	Timeout     time.Duration    `json:"timeout"`
}

type report struct {
	Inventory *Inventory `json:"inventory,omitempty"`
	failure
}

// runWorker starts the child and returns its result. The exit status is ignored, because inside
// the shim the reaper collects it. The report says whether the probe succeeded.
func runWorker(ctx context.Context, program string, lock *os.File, job Job) (*Inventory, error) {
	input, err := json.Marshal(job)
	if err != nil {
		return nil, err
	}
	reportReader, reportWriter, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer reportReader.Close()

	var stderr bytes.Buffer
	cmd := &exec.Cmd{
		Path:        program,
		Args:        []string{program, "probe", "--" + WorkerFlag},
		Dir:         "/",
		Stdin:       bytes.NewReader(input),
		Stderr:      &stderr,
		ExtraFiles:  []*os.File{lock, reportWriter},
		SysProcAttr: &syscall.SysProcAttr{Setpgid: true},
	}
	err = cmd.Start()
	reportWriter.Close()
	if err != nil {
		return nil, problem.Causef("cannot run the GPU probe (%w)", err).Remedyf("reinstall nvshim")
	}

	var result report
	var decodeErr error
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		decodeErr = json.NewDecoder(reportReader).Decode(&result)
		_ = cmd.Wait()
	}()
	select {
	case <-finished:
	case <-ctx.Done():
		// The group includes a modprobe that the child may be waiting for.
		_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL)
		select {
		case <-finished:
		case <-time.After(killGrace):
		}
		return nil, context.Cause(ctx)
	}

	warnings, crashLine := readStderr(stderr.String())
	cause := result.problem()
	if result.Error == "" {
		if decodeErr == nil && result.Inventory != nil {
			result.Inventory.addWarnings(warnings)
			return result.Inventory, nil
		}
		cause = problem.Causef("the GPU probe %s ended without a result, saying %.200q", program, crashLine).
			Remedyf("check that nvidia-smi works and that nvshim and the shim are from one release")
	}
	// A warning often explains the failure that follows it.
	var earlier strings.Builder
	for _, warning := range warnings {
		earlier.WriteString(warning.Error() + "; then ")
	}
	return nil, problem.Problem{Cause: earlier.String() + cause.Cause, Remedy: cause.Remedy}
}

// readStderr returns the child's warnings, and the line that best explains a crash. That is the
// line with which Go's runtime reports the crash, or else the first line that is not a warning.
func readStderr(text string) (warnings []problem.Problem, crashLine string) {
	var others []string
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		encoded, isWarning := strings.CutPrefix(line, warningPrefix)
		switch {
		case isWarning:
			var warning problem.Problem
			if json.Unmarshal([]byte(encoded), &warning) != nil {
				warning = problem.Problem{Cause: encoded}
			}
			warnings = append(warnings, warning)
		case line != "":
			others = append(others, line)
		}
	}
	if len(others) == 0 {
		return warnings, ""
	}
	crash := slices.IndexFunc(others, func(line string) bool {
		return strings.HasPrefix(line, "SIG") || strings.HasPrefix(line, "panic: ") || strings.HasPrefix(line, "fatal error: ")
	})
	return warnings, others[max(crash, 0)]
}

// Warn tells the parent about something that the child could not do.
func Warn(warning problem.Problem) {
	warning.Cause = strings.ReplaceAll(warning.Cause, "\n", "; ")
	encoded, _ := json.Marshal(warning) // strings always encode
	// The first newline ends any line that one of the driver's libraries has left unfinished.
	fmt.Fprintf(os.Stderr, "\n%s%s\n", warningPrefix, encoded)
}

// ServeWorker is the child's side of runWorker. It reads the job, calls probe and sends the
// report.
func ServeWorker(stdin io.Reader, probe func(Job) (*Inventory, error)) error {
	var stat unix.Stat_t
	err := unix.Fstat(reportFD, &stat)
	if err != nil || stat.Mode&unix.S_IFMT != unix.S_IFIFO {
		return problem.Causef("--%s is for the shim's own use", WorkerFlag).Remedyf("leave it out")
	}
	unix.CloseOnExec(lockFD)
	unix.CloseOnExec(reportFD)

	var job Job
	if err := json.NewDecoder(stdin).Decode(&job); err != nil {
		return fmt.Errorf("read the probe's job: %w", err)
	}
	if job.Format != Format {
		return fmt.Errorf("asked for inventory format %d, but this nvshim writes format %d", job.Format, Format)
	}
	// The parent enforces the timeout. This timer ends the child if the parent was killed first.
	watchdog := time.AfterFunc(job.Timeout+killGrace, func() { _ = unix.Kill(-os.Getpid(), unix.SIGKILL) })
	defer watchdog.Stop()

	var result report
	inv, err := probe(job)
	if err != nil {
		result.failure = failureOf(err)
	} else {
		result.Inventory = inv
	}
	return json.NewEncoder(os.NewFile(reportFD, "report")).Encode(result)
}
