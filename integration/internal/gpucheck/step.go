package gpucheck

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"nvshim/integration/internal/capture"
)

// killGrace is how long a step gets to return after its commands were killed.
const killGrace = 2 * time.Second

// skipped is the error of a step that cannot check its claim on this machine.
type skipped string

func (s skipped) Error() string { return string(s) }

// runner runs the steps of a phase, one at a time.
type runner struct {
	*sender
	ctx context.Context
	job job
	// afterStep, if set, runs before each step's verdict is sent.
	afterStep func()

	// mu guards undos, because a step that was abandoned at its time limit may still add to
	// the list.
	mu    sync.Mutex
	undos []func()
}

// step is a check in progress.
type step struct {
	*runner
	// ctx ends at the step's time limit.
	ctx context.Context
	// log goes into the capture. detail goes into the report too.
	log, detail buffer
}

// check runs body as a step, and reports whether it passed.
func (r *runner) check(claim string, body func(*step) error) bool {
	return r.checkWithin(r.job.StepLimit, claim, body)
}

func (r *runner) checkWithin(limit time.Duration, claim string, body func(*step) error) bool {
	_, passed := obtainWithin(r, limit, claim, func(s *step) (struct{}, error) { return struct{}{}, body(s) })
	return passed
}

// obtain is like check, for a step that returns a value. The value is passed on even if the
// step fails.
func obtain[T any](r *runner, claim string, body func(*step) (T, error)) (value T, passed bool) {
	return obtainWithin(r, r.job.StepLimit, claim, body)
}

func obtainWithin[T any](r *runner, limit time.Duration, claim string, body func(*step) (T, error)) (value T, passed bool) {
	ctx, cancel := context.WithTimeoutCause(r.ctx, limit, fmt.Errorf("no result within %s", limit))
	defer cancel()
	s, start := &step{runner: r, ctx: ctx}, time.Now()
	var err error = skipped("the run was cut short")
	if r.ctx.Err() == nil {
		value, err = await(s, body)
	}

	result := capture.Step{Claim: claim, Verdict: capture.Pass, Duration: time.Since(start), Detail: s.detail.String()}
	if err != nil {
		result.Verdict, result.Detail = capture.Fail, result.Detail+err.Error()
	}
	if _, isSkip := errors.AsType[skipped](err); isSkip {
		result.Verdict = capture.Skip
	}
	if r.afterStep != nil {
		r.afterStep()
	}
	r.send(message{Step: &result, Output: []byte(s.log.String())})
	return value, err == nil
}

// await runs body and waits for its result. If body has not returned within killGrace after
// the step's time limit, as in an uninterruptible system call, await abandons it.
func await[T any](s *step, body func(*step) (T, error)) (T, error) {
	type outcome struct {
		value T
		err   error
	}
	done := make(chan outcome, 1)
	go func() {
		value, err := body(s)
		done <- outcome{value, err}
	}()
	var o outcome
	select {
	case o = <-done:
	case <-s.ctx.Done():
		select {
		case o = <-done:
		case <-time.After(killGrace):
			o.err = fmt.Errorf("%w, and the step cannot be stopped", context.Cause(s.ctx))
		}
	}
	return o.value, o.err
}

// atEnd registers work for the end of the phase. The last to be registered runs first.
func (r *runner) atEnd(undo func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.undos = append(r.undos, undo)
}

func (r *runner) undoAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, undo := range slices.Backward(r.undos) {
		undo()
	}
}

// packed returns the path of a file that Pack wrote.
func (r *runner) packed(name string) (string, error) {
	path := r.job.Folder + "/" + name
	if _, err := os.Stat(path); err != nil {
		return "", skipped(err.Error())
	}
	return path, nil
}

// tell adds a line to what the report says under the step.
func (s *step) tell(text string) {
	_, _ = fmt.Fprintln(&s.detail, strings.TrimRight(text, "\n"))
}

// logError records an error that does not make the step fail.
func (s *step) logError(err error) {
	if err != nil {
		_, _ = fmt.Fprintln(&s.log, err)
	}
}

// command prepares a command that is logged, and killed with its children at the step's time
// limit. The command gets env in addition to this process's environment.
func (s *step) command(env []string, name string, args ...string) *exec.Cmd {
	_, _ = fmt.Fprintln(&s.log, "$", strings.Join(slices.Concat(env, []string{name}, args), " "))
	cmd := exec.CommandContext(s.ctx, name, args...)
	cmd.Env = append(os.Environ(), env...)
	cmd.Stdout, cmd.Stderr = &s.log, &s.log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = killGrace / 2
	return cmd
}

// run returns a command's standard output. If the command fails, the error includes both its
// standard output and its standard error.
func (s *step) run(name string, args ...string) (string, error) {
	return s.runWith(nil, name, args...)
}

func (s *step) runWith(env []string, name string, args ...string) (string, error) {
	var stdout, all buffer
	cmd := s.command(env, name, args...)
	cmd.Stdout, cmd.Stderr = io.MultiWriter(&s.log, &all, &stdout), io.MultiWriter(&s.log, &all)
	err := cmd.Run()
	if err == nil {
		return stdout.String(), nil
	}
	if s.ctx.Err() != nil {
		err = context.Cause(s.ctx)
	}
	s.logError(err)
	return stdout.String(), fmt.Errorf("%s%s: %w", all.String(), name, err)
}

// buffer is safe for concurrent use. It stops growing at twice what the capture
// keeps, so that a command that prints without end cannot use up the memory.
type buffer struct {
	mu      sync.Mutex
	content bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.content.Write(p[:min(len(p), 2*capture.MaxEntrySize-b.content.Len())])
	return len(p), nil
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.content.String()
}
