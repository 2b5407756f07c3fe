package shim

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/go-runc"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"nvshim/shim/internal/bundle"
)

// cleanUp is the `delete` command. containerd runs it whenever it loses a task's
// connection: after every normal Delete, and when the daemon has died. In the
// second case the reply becomes the task's exit event.
//
// It goes on after errors, because containerd keeps the bundle of a `delete` that
// fails, and its id with it.
func cleanUp(call invocation, stdout io.Writer) error {
	record, err := bundle.ReadRecord(call.bundle)
	if errors.Is(err, fs.ErrNotExist) {
		record, err = bundle.ReadStockRecord(call.bundle, call.namespace)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err == nil && !record.Deleted {
		if err := record.Runtime.Client(call.bundle).Delete(context.Background(), call.id, &runc.DeleteOpts{Force: true}); err != nil {
			log.L.WithError(err).Warn("cannot remove the container from the OCI runtime")
		}
		if err := bundle.UnmountRootfs(call.bundle); err != nil {
			log.L.WithError(err).Warn("cannot clean up the bundle")
		}
	}
	if err := removeDeadSocket(call.bundle); err != nil {
		log.L.WithError(err).Warn("cannot clean up the shim's socket")
	}

	exit := record.Exit
	if exit == nil {
		pid, _ := runc.ReadPidFile(filepath.Join(call.bundle, bundle.InitPidFile))
		exit = &bundle.Exit{Pid: max(pid, 0), Status: 128 + int(unix.SIGKILL), At: time.Now()}
	}
	return reply(stdout, &taskapi.DeleteResponse{Pid: uint32(exit.Pid), ExitStatus: uint32(exit.Status), ExitedAt: timestamppb.New(exit.At)})
}

// removeDeadSocket leaves a live daemon alone. It may serve other containers, and
// notices by itself that this one's bundle is gone.
func removeDeadSocket(dir string) error {
	address, err := os.ReadFile(filepath.Join(dir, addressFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	socket := socketPath(strings.TrimPrefix(string(address), addressScheme))
	unlock, err := socket.lock()
	if err != nil {
		return err
	}
	defer unlock()
	_, err = socket.removeIfDead()
	return err
}
