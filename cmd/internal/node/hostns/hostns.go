// Package hostns lets a privileged pod in the host's PID namespace use the host's files and programs.
//
// The pod needs no volume for that. A volume of the host's root would keep the host's mounts busy,
// and would resolve absolute links inside the pod.
package hostns

import (
	"os"
	"os/exec"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/internal/problem"
	"nvshim/internal/program"
)

const namespace = "/proc/1/ns/mnt"

// IsOutside reports whether this process has other mounts than PID 1, or may not look at those.
func IsOutside() bool {
	own, _ := os.Readlink("/proc/self/ns/mnt")
	hosts, _ := os.Readlink(namespace)
	return own != hosts
}

// CanEnter reports whether this process has the privileges that Do needs.
func CanEnter() bool {
	return Do(func() error { return nil }) == nil
}

// Do calls work on a thread that is in the host's mount namespace. The programs that work starts
// are in that namespace too, but the goroutines that it starts are not.
func Do(work func() error) error {
	result := make(chan error)
	go func() {
		// The thread stays locked, so that Go ends it with this goroutine.
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The first thread cannot end, and `kubectl exec` joins its namespaces. While it is
			// locked here, the next goroutine gets another.
			defer runtime.UnlockOSThread()
			result <- Do(work)
			return
		}
		if err := enter(); err != nil {
			result <- problem.Causef("cannot enter the host's mount namespace (%w)", err).
				Remedyf("run this in the pod of nvshim-installer, or with kubectl debug node/NAME --profile=sysadmin")
			return
		}
		result <- work()
	}()
	return <-result
}

func enter() error {
	file, err := os.Open(namespace)
	if err != nil {
		return err
	}
	defer file.Close()
	// The kernel refuses to move a thread that shares its root and working folder with others.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(int(file.Fd()), unix.CLONE_NEWNS)
}

// Command prepares a program of the host, without the pod's variables. Create it and run it within Do.
func Command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Env = []string{"PATH=" + strings.Join(program.UsualFolders(), ":")}
	return cmd
}
