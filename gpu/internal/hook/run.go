// Package hook is the prestart hook. It does what an OCI spec cannot say: it
// links the driver into the places where programs look, enters it in the
// image's linker cache, and covers the module's parameters.
//
// runc runs it as root in the host's namespaces, after the container's mounts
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
)

// Run is the hook's main function. It takes the arguments after Verb and the
// container's state, and changes the process for good: exit afterwards.
func Run(args []string, stdin io.Reader) error {
	// A large linker cache would cause collections, and the process is about to end.
	debug.SetGCPercent(-1)
	debug.SetMemoryLimit(256 << 20)
	plan, err := hookargs.Parse(args)
	if err != nil {
		return fmt.Errorf("%s is meant to be run by runc: %w", hookargs.Verb, err)
	}
	var state specs.State
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return fmt.Errorf("read the container's state from stdin: %w", err)
	}

	// Only the container's mount namespace has the driver folder and the volumes.
	var root *rootfs.Root
	process := "/proc/" + strconv.Itoa(state.Pid)
	if plan.Inside {
		process = "/proc/self"
		root, err = openFromInside(&plan, state.Bundle)
	} else {
		root, err = rootfs.Open(process+"/root", plan.Rootfs)
	}
	if err != nil {
		return err
	}
	defer root.Close()

	unix.Umask(0o022)
	image := image{root: root, plan: plan, process: process}
	if plan.CoverParams {
		// Without the cover the driver's libraries make nodes, but open no more.
		if err := coverParams(root, process, plan.MountLabel); err != nil {
			image.warnings = append(image.warnings, fmt.Errorf("cover %s: %w", paramsPath, err))
		}
	}
	err = image.install()
	image.report(state.ID)
	if err != nil {
		return fmt.Errorf("cannot add the NVIDIA driver to the container (%w): %s", err, remedy(err))
	}
	return nil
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

// report gives up on a fifo that nobody empties: a warning must not fail the start.
func (m *image) report(containerID string) {
	if len(m.warnings) == 0 && m.compat.Reason == "" {
		return
	}
	if file, err := os.OpenFile(m.plan.Log, os.O_WRONLY|os.O_APPEND|unix.O_NONBLOCK, 0); err == nil {
		defer file.Close()
		_ = file.SetWriteDeadline(time.Now().Add(time.Second))
		log.L.Logger.SetOutput(file)
	}
	if m.compat.Reason != "" {
		log.L.WithField("id", containerID).Info(m.compat.Reason)
	}
	for _, warning := range m.warnings {
		log.L.WithField("id", containerID).WithError(warning).Warn("skipped a step of adding the NVIDIA driver")
	}
}
