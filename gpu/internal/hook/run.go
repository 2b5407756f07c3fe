package hook

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/rootfs"
)

// Run is the hook's main function. It takes the arguments after Verb and the
// container's state, and changes the process for good: exit afterwards.
func Run(args []string, stdin io.Reader) error {
	plan, err := parsePlan(args)
	if err != nil {
		return fmt.Errorf("%s is meant to be run by runc: %w", Verb, err)
	}
	var state specs.State
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return fmt.Errorf("read the container's state from stdin: %w", err)
	}
	process := "/proc/" + strconv.Itoa(state.Pid)

	// Only the container's mount namespace has the driver folder and the volumes.
	root, err := rootfs.Open(process+"/root", plan.Rootfs)
	if err != nil {
		return err
	}
	defer root.Close()

	unix.Umask(0o022)
	if err := writeAsRootOf(process); err != nil {
		return err
	}
	image := image{root: root, plan: plan}
	err = image.install()
	report(plan.Log, state.ID, image.warnings)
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
func report(logPath, containerID string, warnings []error) {
	if len(warnings) == 0 {
		return
	}
	if file, err := os.OpenFile(logPath, os.O_WRONLY|os.O_APPEND|unix.O_NONBLOCK, 0); err == nil {
		defer file.Close()
		_ = file.SetWriteDeadline(time.Now().Add(time.Second))
		log.L.Logger.SetOutput(file)
	}
	for _, warning := range warnings {
		log.L.WithField("id", containerID).WithError(warning).Warn("skipped a step of adding the NVIDIA driver")
	}
}
