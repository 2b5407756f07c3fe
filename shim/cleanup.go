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

	"nvshim/internal/problem"
	"nvshim/shim/internal/bundle"
)

// cleanUp is the `delete` command. containerd runs it whenever it loses a task's connection, which
// happens after every normal Delete and when the daemon has died. If the daemon has died, the
// reply becomes the task's exit event.
//
// cleanUp goes on after errors. If it failed, containerd would keep the bundle, so that
// the container's id could not be used again, and the workload might run on unseen.
func cleanUp(call invocation, stdout io.Writer) error {
	pid, _ := runc.ReadPidFile(filepath.Join(call.bundle, bundle.InitPidFile))
	record, err := readRecord(call)
	if err != nil {
		record = bundle.Record{Runtime: bundle.NewRuntime("", "", call.namespace)}
		// If Create failed before it ran runc, it is normal that there is no record.
		if pid > 0 || !errors.Is(err, fs.ErrNotExist) {
			log.L.Warn(problem.Causef("cannot read the task's record (%w), so trying the default OCI runtime and root", err).
				Remedyf("if the BinaryName or Root option is set, delete the container %s with that runtime yourself", call.id))
		}
	}
	if !record.Deleted {
		runtime := record.Runtime.Client(call.bundle)
		if err := runtime.Delete(context.Background(), call.id, &runc.DeleteOpts{Force: true}); err != nil {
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
		exit = &bundle.Exit{Pid: max(pid, 0), Status: 128 + int(unix.SIGKILL), At: time.Now()}
	}
	return reply(stdout, &taskapi.DeleteResponse{
		Pid:        uint32(exit.Pid),
		ExitStatus: uint32(exit.Status),
		ExitedAt:   timestamppb.New(exit.At),
	})
}

// readRecord reads our record of the task, or else the stock shim's.
func readRecord(call invocation) (bundle.Record, error) {
	record, err := bundle.ReadRecord(call.bundle)
	if !errors.Is(err, fs.ErrNotExist) {
		return record, err
	}
	record, stockErr := bundle.ReadStockRecord(call.bundle, call.namespace)
	if errors.Is(stockErr, fs.ErrNotExist) {
		return record, err
	}
	return record, stockErr
}

// removeDeadSocket removes the task socket if no daemon listens on it. A running daemon keeps its
// socket, because it may serve other containers. That daemon notices by itself when this
// container's bundle is gone.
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
