package gpucheck

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

// rig is a private containerd into which the test image is imported. It installs nothing,
// and shares no config, socket or namespace with a containerd that the machine may have.
type rig struct {
	// dir is a tmpfs that holds all of the rig's files.
	dir         string
	snapshotter string
	// privileged is set if the host's settings may demand CAP_SYS_ADMIN for a request.
	privileged bool
	containers atomic.Int64
}

// namespace returns the rig's containerd namespace, which also names the containers' parent
// cgroup and runc's state folder.
func (g *rig) namespace() string {
	return filepath.Base(g.dir)
}

// prepareEnvironment puts the packed programs first on PATH, and unsets the variables that a
// containerd started at boot would not have. It then runs the programs to report their
// versions.
func prepareEnvironment(s *step) error {
	err := errors.Join(
		os.Setenv("PATH", s.job.Folder+":"+os.Getenv("PATH")),
		os.Setenv("CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS", "true"),
		os.Unsetenv("LD_LIBRARY_PATH"),
		os.Unsetenv("NOTIFY_SOCKET"))
	for _, command := range [][]string{{filepath.Base(node.Shim), "-version"}, {"containerd", "--version"}, {"runc", "--version"}} {
		output, runErr := s.run(s.job.Folder+"/"+command[0], command[1])
		line, _, _ := strings.Cut(output, "\n")
		s.tell(line)
		err = errors.Join(err, runErr)
	}
	return err
}

// mount mounts a filesystem of the given kind on dir. The mount lasts until unmount is
// called or the phase ends.
func (r *runner) mount(kind, dir string, flags uintptr, data string) (unmount func(), err error) {
	if err := sandbox.Mount(kind, dir, kind, flags, data); err != nil {
		return func() {}, err
	}
	var unmounted atomic.Bool
	unmount = func() {
		if !unmounted.Swap(true) {
			_ = unix.Unmount(dir, unix.MNT_DETACH)
		}
	}
	r.atEnd(unmount)
	return unmount, nil
}

// newRig makes the rig's folder. The folder is a tmpfs, because it must hold executable
// programs and an overlay's upper layer, and the machine's /tmp may allow neither.
func newRig(s *step) (*rig, error) {
	dir, err := os.MkdirTemp("/run", "gputest-")
	if err != nil {
		return nil, err
	}
	s.atEnd(func() { _ = os.Remove(dir) })
	if _, err := s.mount("tmpfs", dir, 0, "mode=755"); err != nil {
		return nil, err
	}
	g := &rig{dir: dir, privileged: len(glob(settingsDir+"/config.toml", "/etc/nvidia-container-runtime/config.toml")) > 0}
	if g.privileged {
		s.tell("The host has a settings file, so containers get CAP_SYS_ADMIN in case its settings require that for a GPU request.")
	}
	if !hasCgroups() {
		s.tell("No cgroups are mounted, so cgroup v2 is mounted for this run.")
		_, err = s.mount("cgroup2", cgroupRoot, 0, "")
	}
	return g, err
}

func (g *rig) startContainerd(s *step) error {
	daemon, err := node.StartContainerdIn(g.dir)
	if err != nil {
		return err
	}
	s.atEnd(func() {
		g.removeContainers()
		daemon.Kill()
		for _, dir := range glob(cgroupRoot+"/"+g.namespace(), cgroupRoot+"/*/"+g.namespace(), "/run/containerd/runc/"+g.namespace()) {
			_ = os.Remove(dir)
		}
	})
	return nil
}

// removeContainers ends the containers that are still running because their ctr was killed
// at a time limit.
func (g *rig) removeContainers() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	ids, _ := exec.CommandContext(ctx, "ctr", g.ctrArgs("tasks", "list", "--quiet")...).Output()
	for id := range strings.FieldsSeq(string(ids)) {
		_ = exec.CommandContext(ctx, "ctr", g.ctrArgs("tasks", "delete", "--force", id)...).Run()
	}
}

func (g *rig) keepLog(s *sender) {
	if log, err := os.ReadFile(node.PlacesIn(g.dir).Log); err == nil {
		s.keep(capture.ContainerdLogEntry, log)
	}
}

func (g *rig) ctrArgs(args ...string) []string {
	return append([]string{"--address", node.PlacesIn(g.dir).Address, "--namespace", g.namespace()}, args...)
}

// importImage imports the image with the first snapshotter that works on this machine, and
// returns that snapshotter's name.
func (g *rig) importImage(s *step) (snapshotter string, err error) {
	for _, snapshotter = range []string{"overlayfs", "native"} {
		_, err = s.run("ctr", g.ctrArgs("images", "import", "--local", "--snapshotter", snapshotter, filepath.Join(s.job.Folder, imageFile))...)
		if err == nil {
			s.tell("snapshotter: " + snapshotter)
			break
		}
	}
	return snapshotter, err
}

// container says what to run. Its zero value is a container without a GPU.
type container struct {
	// device is the value of NVIDIA_VISIBLE_DEVICES.
	device string
	// flags are additional flags for `ctr run`.
	flags []string
	// root is a folder to use in place of the image.
	root string
}

// specKeeper is a wrapper around runc that saves the bundle's JSON files. containerd removes
// a bundle when its container ends or fails to start, so the spec has to be copied on its
// way to runc.
const specKeeper = `#!/bin/sh
for argument; do
	if [ "$previous" = --bundle ]; then cp "$argument"/*.json "${0%/*}"; fi
	previous=$argument
done
exec runc "$@"
`

// run runs a command in a new container, and keeps the container's spec.
func (g *rig) run(s *step, c container, command ...string) (string, error) {
	id := g.nextID()
	dir := filepath.Join(g.dir, "specs", id)
	err := errors.Join(
		shell.WriteFile(dir+"/keep-spec", specKeeper, 0o755),
		shell.WriteFile(dir+"/options.toml", fmt.Sprintf("BinaryName = %q\n", dir+"/keep-spec"), 0o644))
	if err != nil {
		return "", err
	}
	c.flags = slices.Concat(c.flags, []string{"--runtime-config-path", dir + "/options.toml"})
	output, err := s.run("ctr", g.runArgs(id, c, command)...)
	for _, name := range []string{"config.json", "nvidia.json"} {
		if content, err := os.ReadFile(filepath.Join(dir, name)); err == nil {
			s.keep("containers/"+id+"/"+name, content)
		}
	}
	return output, err
}

func (g *rig) nextID() string {
	return fmt.Sprintf("c%02d", g.containers.Add(1))
}

func (g *rig) runArgs(id string, c container, command []string) []string {
	// ctr's default of 1024 CPU shares fails where the cpu controller is missing.
	args := g.ctrArgs("run", "--rm", "--runtime", node.Runtime, "--cpu-shares", "0", "--fifo-dir", g.dir+"/fifo")
	if c.device != "" {
		args = append(args, "--env", "NVIDIA_VISIBLE_DEVICES="+c.device)
	}
	if g.privileged {
		args = append(args, "--cap-add", "CAP_SYS_ADMIN")
	}
	source := []string{"--snapshotter", g.snapshotter, imageName}
	if c.root != "" {
		source = []string{"--rootfs", c.root}
	}
	return slices.Concat(args, c.flags, source, []string{id}, command)
}
