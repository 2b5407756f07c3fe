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
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"nvshim/shim/internal/bundle"
)

// dismissTimeout leaves room within the 5 seconds that containerd gives `delete`.
const dismissTimeout = 2 * time.Second

// cleanUp is the `delete` command. containerd runs it whenever it loses a task's
// connection: after every normal Delete, and when the daemon has died. In the
// second case the reply becomes the task's exit event.
//
// It goes on after errors, because containerd keeps the bundle of a `delete` that
// fails, and its id with it.
func cleanUp(call invocation, stdout io.Writer) error {
	record, err := bundle.ReadRecord(call.bundle)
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
	if err := releaseDaemon(call, !record.Deleted); err != nil {
		log.L.WithError(err).Warn("cannot clean up the shim's socket")
	}

	exit := record.Exit
	if exit == nil {
		pid, _ := runc.ReadPidFile(filepath.Join(call.bundle, bundle.InitPidFile))
		exit = &bundle.Exit{Pid: max(pid, 0), Status: 128 + int(unix.SIGKILL), At: time.Now()}
	}
	return reply(stdout, &taskapi.DeleteResponse{Pid: uint32(exit.Pid), ExitStatus: uint32(exit.Status), ExitedAt: timestamppb.New(exit.At)})
}

// releaseDaemon removes the socket of a dead daemon. A live one may serve other
// containers and keeps its socket. With dismiss, it is told what containerd no
// longer can: that this container is gone.
func releaseDaemon(call invocation, dismiss bool) error {
	address, err := os.ReadFile(filepath.Join(call.bundle, addressFile))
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
	conn, err := socket.dialOrRemove()
	unlock()
	if conn == nil {
		return err
	}
	client := ttrpc.NewClient(conn)
	defer client.Close()
	if !dismiss {
		return nil
	}

	ctx, cancel := context.WithTimeout(context.Background(), dismissTimeout)
	defer cancel()
	// The first two fail if the daemon never had the container, and the last if it
	// is on its way out anyway.
	daemon := taskapi.NewTTRPCTaskClient(client)
	_, _ = daemon.Wait(ctx, &taskapi.WaitRequest{ID: call.id})
	_, _ = daemon.Delete(ctx, &taskapi.DeleteRequest{ID: call.id})
	_, _ = daemon.Shutdown(ctx, &taskapi.ShutdownRequest{ID: call.id})
	return nil
}
