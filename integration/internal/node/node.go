// Package node installs the product in a sandbox and runs containerd there, at
// the paths that a real host would use.
package node

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

// Names and places inside the sandbox.
const (
	Runtime      = "io.containerd.nvidia.v2"
	Shim         = "/usr/local/bin/containerd-shim-nvidia-v2"
	Nvshim       = "/usr/local/bin/nvshim"
	Wrapper      = "/usr/local/bin/nvshim-runc"
	Runc         = "/usr/local/bin/runc"
	StockRuntime = "io.containerd.runc.v2"
	StockShim    = "/usr/local/bin/containerd-shim-runc-v2"
	Address      = "/run/containerd/containerd.sock"
	LogFile      = "/tmp/containerd.log"

	configFile = "/etc/containerd/config.toml"
)

// Programs are the absolute paths of the folders that hold what a node runs.
type Programs struct {
	Product, Containerd, Runc string
}

// RegisterFlags lets the Makefile say where it built the programs.
func (p *Programs) RegisterFlags() {
	flag.StringVar(&p.Product, "product", "", "folder with the shim and nvshim")
	flag.StringVar(&p.Containerd, "containerd", "", "folder with containerd and ctr")
	flag.StringVar(&p.Runc, "runc", "", "folder with runc")
}

// Folders returns what the sandbox has to share.
func (p Programs) Folders() ([]string, error) {
	folders := []string{p.Product, p.Containerd, p.Runc}
	for _, folder := range folders {
		if !filepath.IsAbs(folder) {
			return nil, errors.New("-product, -containerd and -runc must name the built programs: use the make targets")
		}
	}
	return folders, nil
}

// RemoveMachinesOwn removes the product, containerd's config and other container engines, if the
// machine has them, from the sandbox's overlay.
func RemoveMachinesOwn() error {
	if !sandbox.Inside() {
		return errors.New("refusing to remove programs outside the sandbox")
	}
	errs := []error{hideEngines()}
	for _, path := range []string{"/etc/containerd", "/var/lib/containerd-shim-nvidia", "/opt/nvshim"} {
		errs = append(errs, os.RemoveAll(path))
	}
	for _, program := range []string{Shim, Nvshim, Wrapper, Wrapper + "-docker"} {
		errs = append(errs, os.RemoveAll(program), os.RemoveAll("/usr/bin/"+filepath.Base(program)))
	}
	return errors.Join(errs...)
}

// Install puts the programs on PATH, in place of any that the machine has. The
// product is copied, so that tests can replace it.
func (p Programs) Install() error {
	if !sandbox.Inside() {
		return errors.New("refusing to install outside the sandbox")
	}
	return errors.Join(
		RemoveMachinesOwn(),
		os.Setenv("CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS", "true"),
		shell.Copy(Shim, filepath.Join(p.Product, filepath.Base(Shim))),
		shell.Copy(Nvshim, filepath.Join(p.Product, filepath.Base(Nvshim))),
		shell.Link(Wrapper, filepath.Base(Shim)),
		shell.Link(Wrapper+"-docker", filepath.Base(Shim)),
		shell.Link(Runc, filepath.Join(p.Runc, "runc")),
		shell.Link("/usr/local/bin/containerd", filepath.Join(p.Containerd, "containerd")),
		shell.Link(StockShim, filepath.Join(p.Containerd, filepath.Base(StockShim))),
		shell.Link("/usr/local/bin/ctr", filepath.Join(p.Containerd, "ctr")),
	)
}

// hideEngines removes the machine's other container engines from the sandbox, because nvshim would find them.
func hideEngines() error {
	var errs []error
	for _, pattern := range []string{"/usr/*bin/", "/usr/local/*bin/"} {
		for _, name := range []string{"dockerd", "podman", "nerdctl", "crio"} {
			paths, _ := filepath.Glob(pattern + name)
			for _, path := range paths {
				errs = append(errs, os.Remove(path))
			}
		}
	}
	return errors.Join(append(errs, os.RemoveAll("/etc/docker"))...)
}

// WithoutCRI is a config for every containerd from 1.6 on.
const WithoutCRI = `version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.nri.v1.nri"]
`

// Containerd is a running daemon.
type Containerd struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// StartContainerd returns when the daemon accepts connections.
func StartContainerd(config string) (*Containerd, error) {
	return Places{Config: configFile, Address: Address, Log: LogFile}.start(config)
}

// Places are the files by which a containerd is known.
type Places struct {
	Config, Address, Log string
}

// PlacesIn returns those of the containerd that StartContainerdIn starts.
func PlacesIn(dir string) Places {
	return Places{Config: dir + "/config.toml", Address: dir + "/containerd.sock", Log: dir + "/containerd.log"}
}

// StartContainerdIn starts a daemon without CRI that keeps its config, socket and
// state in dir, so that it can run beside the machine's own.
func StartContainerdIn(dir string) (*Containerd, error) {
	places := PlacesIn(dir)
	return places.start(fmt.Sprintf(`version = 2
root = %q
state = %q
imports = []
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.nri.v1.nri", "io.containerd.internal.v1.opt"]
[grpc]
address = %[3]q
[ttrpc]
address = %[4]q
`, dir+"/root", dir+"/state", places.Address, places.Address+".ttrpc"))
}

func (p Places) start(config string) (*Containerd, error) {
	if err := shell.WriteFile(p.Config, config, 0o644); err != nil {
		return nil, err
	}
	log, err := os.OpenFile(p.Log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	c := &Containerd{cmd: exec.Command("containerd", "--config", p.Config), exited: make(chan struct{})}
	c.cmd.Stdout, c.cmd.Stderr = log, log
	if err := c.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = c.cmd.Wait()
		close(c.exited)
	}()

	for timeout := time.After(time.Minute); ; {
		if conn, err := net.Dial("unix", p.Address); err == nil {
			return c, conn.Close()
		}
		select {
		case <-time.After(5 * time.Millisecond):
			continue
		case <-c.exited:
		case <-timeout:
		}
		_ = c.cmd.Process.Kill()
		output, _ := os.ReadFile(p.Log)
		return nil, fmt.Errorf("containerd did not come up:\n%s", output)
	}
}

// Pid returns the daemon's process id.
func (c *Containerd) Pid() int {
	return c.cmd.Process.Pid
}

// Kill ends the daemon as a crash would.
func (c *Containerd) Kill() {
	_ = c.cmd.Process.Kill()
	<-c.exited
}

// Import stores the folder root as an image in one of containerd's namespaces.
func Import(namespace, name, root string, config oci.ImageConfig) error {
	packed, err := image.Pack(root, config)
	if err != nil {
		return err
	}
	return ImportImage(namespace, name, packed)
}

// ImportImage stores an image in one of containerd's namespaces.
func ImportImage(namespace, name string, packed image.Image) error {
	const archive = "/tmp/image.tar"
	defer os.Remove(archive)
	if err := packed.WriteArchive(archive, name); err != nil {
		return err
	}
	_, err := shell.Run("ctr", "--namespace", namespace, "images", "import", archive)
	return err
}

// HasController reports whether containers can be limited by a cgroup controller.
// Without "cpu", ctr's default of 1024 CPU shares fails.
func HasController(name string) bool {
	if available, err := os.ReadFile("/sys/fs/cgroup/cgroup.controllers"); err == nil {
		return slices.Contains(strings.Fields(string(available)), name)
	}
	_, err := os.Stat("/sys/fs/cgroup/" + name)
	return err == nil
}
