// Package hook is the prestart hook, which does what an OCI spec cannot express. It
// links the driver's files into the folders where programs look for them, adds the
// libraries to the image's linker cache, and mounts a copy over the kernel module's
// parameters.
//
// runc runs the hook as root in the host's namespaces, after the container's mounts
// and before pivot_root. The image is untrusted: nothing in it is run or
// loaded, and all access goes through package rootfs.
package hook

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strconv"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/rootfs"
	"nvshim/internal/problem"
	"nvshim/internal/rootless"
)

// Run is the hook's main function. It takes the arguments after hookargs.Verb, and reads
// the container's state from stdin. The caller must exit afterwards, because Run changes
// the umask, the garbage collector's settings and the thread's credentials.
func Run(args []string, stdin io.Reader) error {
	// A large linker cache would trigger garbage collection, which a process this short does not need.
	debug.SetGCPercent(-1)
	debug.SetMemoryLimit(256 << 20)
	plan, err := hookargs.Parse(args)
	if err != nil {
		return fmt.Errorf("%s is meant to be run by runc: %w", hookargs.Verb, err)
	}
	state, err := ReadState(stdin)
	if err != nil {
		return fmt.Errorf("read the container's state from stdin: %w", err)
	}

	// Inside the container's user namespace, root's hook would look rootless too.
	var accessWarnings []error
	if !plan.Inside && rootless.Active() {
		accessWarnings, err = checkRootlessAccess(state.Bundle)
		if err != nil {
			return err
		}
	}

	// Open the root through the container's process, because only its mount namespace has
	// the driver folder and the volumes.
	var root *rootfs.Root
	var warnings []error
	process := "/proc/" + strconv.Itoa(state.Pid)
	if plan.Inside {
		process = "/proc/self"
	}
	if plan.FromBundle || plan.Inside {
		root, warnings, err = openFromBundle(&plan, process, state)
	} else {
		root, err = rootfs.Open(process+"/root", plan.Rootfs)
	}
	if err != nil {
		return err
	}
	defer root.Close()

	unix.Umask(0o022)
	image := image{root: root, plan: plan, process: process, warnings: append(accessWarnings, warnings...)}
	if plan.CoverParams {
		// A failure is only a warning. The driver's libraries may then create device nodes,
		// but the device cgroup still decides which of them can be opened.
		if err := coverParams(root, process, plan.MountLabel); err != nil {
			image.warnings = append(image.warnings, fmt.Errorf("cover %s: %w", paramsPath, err))
		}
	}
	err = image.install()
	image.report(state.ID)
	if err != nil {
		return problem.Causef("cannot add the NVIDIA driver to the container (%w)", err).Remedyf("%s", remedy(err))
	}
	return nil
}

// ReadState reads the container's state, which the runtime sends to a hook's stdin.
func ReadState(stdin io.Reader) (specs.State, error) {
	var state specs.State
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return specs.State{}, err
	}
	if state.Bundle == "/" {
		// crun reports its working directory as the bundle, and loses that when it prepares devices
		// for a user namespace: https://github.com/containers/crun/issues/2025. The container's
		// process is still in the bundle.
		if folder, err := os.Readlink("/proc/" + strconv.Itoa(state.Pid) + "/cwd"); err == nil {
			state.Bundle = folder
		}
	}
	return state, nil
}

func remedy(err error) string {
	switch {
	case errors.Is(err, unix.EROFS):
		return "give it a writable snapshot, and make its root read-only through the spec instead"
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		return "free some space for its snapshot"
	default:
		return "repair that path in the image"
	}
}

// report logs the warnings and the choice of libcuda.
func (m *image) report(containerID string) {
	if len(m.warnings) == 0 && m.compat.Reason == "" {
		return
	}
	defer LogTo(m.plan.Log)()
	if m.compat.Reason != "" {
		log.L.WithField("id", containerID).Info(m.compat.Reason)
	}
	for _, warning := range m.warnings {
		log.L.WithField("id", containerID).WithError(warning).Warn("skipped a step of adding the NVIDIA driver")
	}
}

// LogTo sends the process's log to the file or fifo at path, if there is one. Writes to a fifo that
// nobody reads give up after a second, because a warning must not fail the start.
func LogTo(path string) (closeLog func()) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|unix.O_NONBLOCK, 0)
	if err != nil {
		return func() {}
	}
	_ = file.SetWriteDeadline(time.Now().Add(time.Second))
	log.L.Logger.SetOutput(file)
	return func() { _ = file.Close() }
}
