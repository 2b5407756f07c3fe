package gpucheck

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"nvshim/integration/internal/capture"
)

// checkWatcher checks which GPUs the watcher keeps open. The watcher is the device plugin's
// child process that listens for Xids, and a GPU that it keeps open cannot be reset.
func checkWatcher(r *runner, g *rig, version string, gpu capture.ListedGPU) {
	node := fmt.Sprint("nvidia", gpu.Minor)
	r.check("the watcher samples its GPU, and holds only that one open", func(s *step) error {
		t, err := newTrace(s, g, capture.WatcherCallsEntry)
		if err != nil {
			return err
		}
		last, held, err := watch(s, t.env, version, gpu.UUID+"=/dev/"+node)
		switch {
		case err != nil:
		case last.Trouble != "":
			err = fmt.Errorf("the watcher reports: %s", last.Trouble)
		case !slices.Equal(held, []string{node}):
			err = fmt.Errorf("the watcher holds %v, and should hold %s", held, node)
		}
		return errors.Join(err, t.keep(s))
	})
	// This check shows that the watcher leaves unwatched GPUs closed, even on a host that
	// has only one GPU.
	r.check("a watcher that is given no existing GPU holds none open", func(s *step) error {
		_, held, err := watch(s, nil, version, "GPU-none=/dev/nvidia250")
		if err == nil && len(held) > 0 {
			return fmt.Errorf("the watcher holds %v", held)
		}
		return err
	})
}

// observation is the part of the watcher's messages that the checks use.
type observation struct {
	Trouble string
	Load    *struct{}
}

var gpuNode = regexp.MustCompile(`^nvidia\d+$`)

// watch runs a watcher until it reports a sample or a problem, and returns the names of the
// GPU nodes that it then has open.
func watch(s *step, env []string, version, subject string) (last observation, held []string, err error) {
	files := s.job.Findings.DriverFiles
	nvml := slices.IndexFunc(files, func(path string) bool {
		_, class := readELF(path)
		return filepath.Base(path) == "libnvidia-ml.so."+version && class == 64
	})
	if nvml < 0 {
		return last, nil, fmt.Errorf("libnvidia-ml.so.%s is not among the captured files", version)
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return last, nil, err
	}
	defer reader.Close()
	cmd := s.command(env, "nvshim", "nvidia-watch", files[nvml], subject)
	cmd.ExtraFiles = []*os.File{writer}
	if err := errors.Join(cmd.Start(), writer.Close()); err != nil {
		return last, nil, err
	}
	stop := func() {
		_ = cmd.Cancel()
		_ = cmd.Wait()
	}

	for decoder := json.NewDecoder(io.TeeReader(reader, &s.log)); last.Load == nil && last.Trouble == ""; {
		if err := decoder.Decode(&last); err != nil {
			stop()
			return last, nil, fmt.Errorf("%sthe watcher stopped reporting: %w", s.log.String(), err)
		}
	}
	defer stop()
	descriptors := glob(fmt.Sprintf("/proc/%d/fd/*", cmd.Process.Pid))
	if len(descriptors) == 0 {
		return last, nil, errors.New("the watcher has exited, so its open files are unknown")
	}
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor)
		_, _ = fmt.Fprintln(&s.log, descriptor, "->", target)
		name := filepath.Base(target)
		if gpuNode.MatchString(name) && !slices.Contains(held, name) {
			held = append(held, name)
		}
	}
	return last, held, nil
}
