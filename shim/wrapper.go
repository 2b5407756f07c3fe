package shim

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"nvshim/internal/problem"
	"nvshim/internal/program"
	"nvshim/shim/internal/runcargs"
)

// Wrapper is an OCI runtime that edits a bundle and then executes the real runtime in its own
// place. It is for container engines that cannot run a containerd shim. Like the shim, it keeps
// updates from changing which devices a container may use.
type Wrapper struct {
	// Runtimes are names or paths. The first that exists is used.
	Runtimes []string
	// RuntimesErr is set if Runtimes is only a guess. A command that creates a container then fails
	// with this error. The other commands go on, so that running containers can be stopped.
	RuntimesErr error
	// EditBundle is like Runtime.EditBundle, except that only the NoCheckpoint field of its result
	// is used.
	EditBundle func(ctx context.Context, dir string) (Edited, error)
}

// Exec takes runc's arguments and replaces this process with the real runtime. It returns only if
// that fails.
func (w Wrapper) Exec(args []string) error {
	call, err := runcargs.Parse(args)
	if err == nil {
		err = w.exec(call, args)
	}
	// Engines show the user the last error in the runtime's log, and not the runtime's stderr.
	appendToLog(call, err.Error())
	return err
}

// appendToLog adds an error to the runtime's log, if there is one.
func appendToLog(call runcargs.Call, message string) {
	file, err := os.OpenFile(call.Log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err == nil {
		defer file.Close()
		_, _ = file.Write(logLine(call.LogFormat, message))
	}
}

func (w Wrapper) exec(call runcargs.Call, args []string) error {
	if call.Bundle != "" && w.RuntimesErr != nil {
		return w.RuntimesErr
	}
	runtime, err := w.findRuntime()
	if err != nil && call.Bundle == "" {
		// This command creates no container. Fall back to the default runtimes, so that a mistake
		// in the settings cannot keep a running container from being stopped.
		w.Runtimes = slices.Concat(w.Runtimes, []string{"runc", "crun"})
		runtime, err = w.findRuntime()
	}
	if err != nil {
		return err
	}
	switch {
	case call.Bundle != "":
		err = w.edit(call)
	case call.Resources != "":
		args, err = dropDeviceRules(call, args)
	}
	if err != nil {
		return err
	}
	return fmt.Errorf("run %s: %w", runtime, unix.Exec(runtime, append([]string{runtime}, args...), os.Environ()))
}

func (w Wrapper) edit(call runcargs.Call) error {
	dir, err := filepath.Abs(call.Bundle)
	if err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(dir, "config.json")); err != nil {
		return problem.Causef("%s is not a bundle (%w)", dir, err).Remedyf("name one with --bundle")
	}
	defer redirectLog(call, dir)()
	ctx := log.WithLogger(context.Background(), log.L.WithField("id", call.ID))
	edited, err := w.EditBundle(ctx, dir)
	if err == nil && call.Verb == "restore" {
		return edited.NoCheckpoint
	}
	return err
}

// redirectLog moves warnings off stderr if it can, because stderr belongs to the container. Under
// a shim, they go to containerd's own log. Otherwise they go to the runtime's log.
func redirectLog(call runcargs.Call, dir string) (done func()) {
	var file *os.File
	fifo := filepath.Join(dir, LogFifo)
	info, err := os.Stat(fifo)
	if err == nil && info.Mode().Type() == os.ModeNamedPipe {
		file, err = os.OpenFile(fifo, os.O_WRONLY|unix.O_NONBLOCK, 0)
	} else {
		file, err = os.OpenFile(call.Log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
		if err == nil && call.LogFormat == "json" {
			err = log.SetFormat(log.JSONFormat)
		}
	}
	if err == nil {
		log.L.Logger.SetOutput(deadlineWriter{file})
	}
	return func() { _ = file.Close() }
}

// deadlineWriter drops a write after one second, so that a full fifo cannot block the start.
type deadlineWriter struct {
	file *os.File
}

func (w deadlineWriter) Write(p []byte) (int, error) {
	_ = w.file.SetWriteDeadline(time.Now().Add(time.Second))
	_, _ = w.file.Write(p)
	return len(p), nil
}

func logLine(format, message string) []byte {
	now := time.Now().Format(time.RFC3339)
	if format != "json" {
		return fmt.Appendf(nil, "time=%q level=error msg=%q\n", now, message)
	}
	line, _ := json.Marshal(map[string]string{"level": "error", "msg": message, "time": now})
	return append(line, '\n')
}

// findRuntime returns the path of the real runtime. It skips links to this program, which would
// otherwise execute itself in an endless loop.
func (w Wrapper) findRuntime() (string, error) {
	self, err := os.Stat("/proc/self/exe")
	if err != nil {
		return "", err
	}
	for _, name := range program.WithCRIOs(w.Runtimes) {
		for candidate := range program.All(name) {
			info, err := os.Stat(candidate)
			if err == nil && !os.SameFile(info, self) {
				return candidate, nil
			}
		}
	}
	return "", problem.Causef("found no OCI runtime named %s", strings.Join(w.Runtimes, " or ")).
		Remedyf("install one, or name it in the runtimes setting")
}
