package task

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/containerd/go-runc"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// Runtime is the part of *runc.Runc that the service uses.
type Runtime interface {
	Create(ctx context.Context, id, bundle string, opts *runc.CreateOpts) error
	Start(ctx context.Context, id string) error
	Exec(ctx context.Context, id string, spec specs.Process, opts *runc.ExecOpts) error
	Kill(ctx context.Context, id string, signal int, opts *runc.KillOpts) error
	Delete(ctx context.Context, id string, opts *runc.DeleteOpts) error
	Pause(ctx context.Context, id string) error
	Resume(ctx context.Context, id string) error
	Update(ctx context.Context, id string, resources *specs.LinuxResources) error
	Ps(ctx context.Context, id string) ([]int, error)
	Checkpoint(ctx context.Context, id string, opts *runc.CheckpointOpts, actions ...runc.CheckpointAction) error
	Restore(ctx context.Context, id, bundle string, opts *runc.RestoreOpts) (int, error)
}

// runtimeError formats a failure as the stock shim does, because Docker and operators' alerts
// match on "OCI runtime <verb> failed".
func runtimeError(verb string, err error) error {
	message := strings.TrimSpace(err.Error())
	if isMissing(err) {
		message += ": install runc on containerd's PATH, or name it in the BinaryName option"
	}
	return fmt.Errorf("OCI runtime %s failed: %s", verb, message)
}

// isMissing reports whether the runtime's binary was not found. go-runc flattens
// some errors into text.
func isMissing(err error) bool {
	return errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) ||
		strings.HasPrefix(err.Error(), "exec: ") || strings.HasPrefix(err.Error(), "fork/exec ")
}

// withLoggedCause replaces "exit status 1" with the last error in runc's log. A command that
// creates a process shares its stderr with that process, so the error cannot be read from there.
func withLoggedCause(err error, logFile string) error {
	content, _ := os.ReadFile(logFile)
	for _, line := range slices.Backward(bytes.Split(content, []byte("\n"))) {
		var entry struct{ Level, Msg string }
		if json.Unmarshal(line, &entry) == nil && entry.Level == "error" {
			return errors.New(entry.Msg)
		}
	}
	return err
}

// isGone reports whether the runtime failed because the container or its process no longer exists.
// Only the error's text shows that, and runc and crun word it differently.
func isGone(err error) bool {
	text := strings.ToLower(err.Error())
	return !isMissing(err) && slices.ContainsFunc(
		[]string{"does not exist", "not running", "no such process", "process already finished"},
		func(phrase string) bool { return strings.Contains(text, phrase) })
}
