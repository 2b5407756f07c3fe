package shim

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"nvshim/internal/problem"
	"nvshim/internal/program"
	"nvshim/shim/internal/runcargs"
)

// Wrapper is an OCI runtime that edits a bundle and then becomes another runtime.
// It serves the engines that cannot run a shim of ours.
type Wrapper struct {
	// Runtimes are names or paths. The first that exists is used.
	Runtimes []string
	// EditBundle is as in Runtime. Of its result, only NoCheckpoint has an effect.
	EditBundle func(ctx context.Context, dir string) (Edited, error)
}

// Exec takes runc's arguments, and returns only with an error.
func (w Wrapper) Exec(args []string) error {
	call, err := runcargs.Parse(args)
	if err == nil {
		err = w.exec(call, args)
	}
	// Engines show the user the last error in this log, and not stderr.
	if file, openErr := os.OpenFile(call.Log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644); openErr == nil {
		defer file.Close()
		_, _ = file.Write(logLine(call.LogFormat, err))
	}
	return err
}

func (w Wrapper) exec(call runcargs.Call, args []string) error {
	runtime, err := w.findRuntime()
	if err != nil {
		return err
	}
	if call.Bundle != "" {
		if err := w.edit(call); err != nil {
			return err
		}
	}
	return fmt.Errorf("run %s: %w", runtime, unix.Exec(runtime, append([]string{runtime}, args...), os.Environ()))
}

func (w Wrapper) edit(call runcargs.Call) error {
	dir, err := filepath.Abs(call.Bundle)
	if err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(dir, "config.json")); err != nil {
		return fmt.Errorf("%s is not a bundle (%w): name one with --bundle", dir, err)
	}
	defer logWarnings(call, dir)()
	ctx := log.WithLogger(context.Background(), log.L.WithField("id", call.ID))
	edited, err := w.EditBundle(ctx, dir)
	if err == nil && call.Verb == "restore" {
		return edited.NoCheckpoint
	}
	return err
}

// logWarnings keeps them off stderr if it can, since that is the container's. The
// best place is containerd's own log, where a shim has one.
func logWarnings(call runcargs.Call, dir string) (done func()) {
	var file *os.File
	var err error
	if info, statErr := os.Stat(filepath.Join(dir, LogFifo)); statErr == nil && info.Mode().Type() == os.ModeNamedPipe {
		file, err = os.OpenFile(filepath.Join(dir, LogFifo), os.O_WRONLY|unix.O_NONBLOCK, 0)
	} else if file, err = os.OpenFile(call.Log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644); err == nil && call.LogFormat == "json" {
		err = log.SetFormat(log.JSONFormat)
	}
	if err == nil {
		log.L.Logger.SetOutput(impatientWriter{file})
	}
	return func() { _ = file.Close() }
}

// impatientWriter gives up on a fifo that nobody empties.
type impatientWriter struct {
	file *os.File
}

func (w impatientWriter) Write(p []byte) (int, error) {
	_ = w.file.SetWriteDeadline(time.Now().Add(time.Second))
	_, _ = w.file.Write(p)
	return len(p), nil
}

func logLine(format string, err error) []byte {
	now := time.Now().Format(time.RFC3339)
	if format != "json" {
		return fmt.Appendf(nil, "time=%q level=error msg=%q\n", now, err.Error())
	}
	line, _ := json.Marshal(map[string]string{"level": "error", "msg": err.Error(), "time": now})
	return append(line, '\n')
}

// findRuntime passes over links to this program, which would call itself for ever.
func (w Wrapper) findRuntime() (string, error) {
	self, err := os.Stat("/proc/self/exe")
	if err != nil {
		return "", err
	}
	for _, name := range w.Runtimes {
		for candidate := range program.All(name) {
			if info, err := os.Stat(candidate); err == nil && !os.SameFile(info, self) {
				return candidate, nil
			}
		}
	}
	return "", problem.Causef("found no OCI runtime named %s", strings.Join(w.Runtimes, " or ")).
		Remedyf("install one, or name it in the runtimes setting")
}
