package shim

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	goruntime "runtime"
	"sync"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/go-runc"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"nvshim/shim/internal/bundle"
	"nvshim/shim/internal/cgroup"
	"nvshim/shim/internal/events"
	"nvshim/shim/internal/exits"
	"nvshim/shim/internal/task"
)

const (
	listenerFD = 3
	// exitGrace is how long the last events and replies get to reach containerd.
	exitGrace = 5 * time.Second
	// sweepInterval is how often the daemon looks for tasks that containerd has dropped.
	sweepInterval = 3 * time.Second
)

// serve is the daemon. It returns after the Shutdown of its last container. It keeps running while
// containerd is down.
func (r Runtime) serve(call invocation) error {
	inherited := os.NewFile(listenerFD, "task socket")
	listener, err := net.FileListener(inherited)
	if err != nil {
		return fmt.Errorf("the daemon must be started by the start command: %w", err)
	}
	// Close the inherited descriptor, or runc would inherit it too. The listener has its own copy.
	_ = inherited.Close()
	removeSocket := sync.OnceFunc(func() { _ = os.Remove(listener.Addr().String()) })
	defer removeSocket()

	logToFifo(filepath.Join(call.bundle, LogFifo))
	log.L = log.L.WithField("runtime", r.Name).WithField("namespace", call.namespace)
	go logStacksOnSignal()
	// containerd sets GOMAXPROCS for the shim. runc and the hooks should not inherit that limit.
	_ = os.Unsetenv("GOMAXPROCS")

	tracker, err := becomeReaper()
	if err != nil {
		return err
	}
	publisher := events.NewPublisher(os.Getenv(ttrpcAddressEnv), call.namespace)
	stopped := make(chan struct{})
	service := task.NewService(task.Config{
		Namespace:      call.namespace,
		EditBundle:     r.EditBundle,
		ChooseBinary:   r.ChooseBinary,
		NewRuntime:     func(runtime bundle.Runtime, dir string) task.Runtime { return runtime.Client(dir) },
		Exits:          tracker,
		CgroupOf:       cgroup.Of,
		AnticipateMove: cgroup.AnticipateMove,
		Publish:        publisher.Publish,
		Stop: func() {
			// Remove the socket now, so that the group's next container starts a new daemon.
			removeSocket()
			close(stopped)
		},
	})

	server, err := newServer(&replyGate{limit: dispatchLimit}, trimWhenIdle())
	if err != nil {
		return err
	}
	taskapi.RegisterTTRPCTaskService(server, service)
	go func() {
		for range time.Tick(sweepInterval) {
			service.Sweep(call.bundle)
		}
	}()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(context.Background(), listener) }()
	select {
	case err := <-failed:
		return fmt.Errorf("serve the task API: %w", err)
	case <-stopped:
	}

	ctx, cancel := context.WithTimeout(context.Background(), exitGrace)
	defer cancel()
	publisher.Close(ctx)
	return server.Shutdown(ctx)
}

// becomeReaper makes the daemon the parent of the processes that runc leaves
// behind. From then on every child is reaped here, so exec.Cmd.Wait no longer
// works: children must be started through runc.Monitor.
func becomeReaper() (*exits.Tracker, error) {
	if err := reaper.SetSubreaper(1); err != nil {
		return nil, fmt.Errorf("become a subreaper: %w", err)
	}
	runc.Monitor = reaper.Default

	tracker := &exits.Tracker{}
	reaped := reaper.Default.Subscribe()
	go func() {
		for exit := range reaped {
			tracker.Reaped(exit)
		}
	}()
	// One pending signal is enough, since Reap collects every exited child.
	childExited := make(chan os.Signal, 1)
	signal.Notify(childExited, unix.SIGCHLD)
	go func() {
		for range childExited {
			if err := reaper.Reap(); err != nil {
				log.L.WithError(err).Error("cannot reap children")
			}
		}
	}()
	return tracker, nil
}

// logToFifo redirects stderr, which gets logs and panics, to the fifo that containerd copies into
// its log. The fifo is opened for reading too, and is non-blocking. So while containerd is down,
// lines are kept until the fifo is full, and dropped after that.
func logToFifo(path string) {
	if fd, err := unix.Open(path, unix.O_RDWR|unix.O_APPEND|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
		_ = unix.Dup3(fd, unix.Stderr, 0)
		_ = unix.Close(fd)
	}
}

// logStacksOnSignal logs the goroutines' stacks on SIGUSR1, as the stock shim does.
func logStacksOnSignal() {
	requests := make(chan os.Signal, 1)
	signal.Notify(requests, unix.SIGUSR1)
	for range requests {
		// Collect garbage first, so that the logged heap size shows a leak.
		goruntime.GC()
		var memory goruntime.MemStats
		goruntime.ReadMemStats(&memory)
		stacks := make([]byte, 48<<10) // less than the fifo holds
		stacks = stacks[:goruntime.Stack(stacks, true)]
		log.L.WithFields(log.Fields{"pid": os.Getpid(), "goroutines": goruntime.NumGoroutine(), "heapKiB": memory.HeapAlloc >> 10}).Infof("stack dump:\n%s", stacks)
	}
}
