package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/containerd/cgroups/v3"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// kind is a way to run a container.
type kind struct {
	name, runtime string
	// binary is the program that the shim calls instead of runc, if any.
	binary   string
	gpu, cdi bool
}

var (
	stock     = kind{name: "Stock shim, no GPU", runtime: node.StockRuntime}
	stockCDI  = kind{name: "Stock shim + NVIDIA's CDI file", runtime: node.StockRuntime, gpu: true, cdi: true}
	toolkit   = kind{name: "Stock shim + nvidia-container-runtime", runtime: node.StockRuntime, binary: toolkitRuntime, gpu: true}
	oursPlain = kind{name: "This shim, no GPU", runtime: node.Runtime}
	ours      = kind{name: "This shim, GPU", runtime: node.Runtime, gpu: true}
	everyKind = []kind{stock, stockCDI, toolkit, oursPlain, ours}
	// bothShims leaves out the slow kinds.
	bothShims = []kind{stock, oursPlain, ours}
)

// slow reports whether the kind runs programs of NVIDIA's toolkit, which make a
// start several times as long.
func (k kind) slow() bool {
	return k.cdi || k.binary == toolkitRuntime
}

// The sizes of the images, as their number of libraries.
const (
	smallImage  = 100
	mediumImage = 1000
	largeImage  = 10000
)

const (
	// namespace is the one that CRI uses, so that pods find the images too.
	namespace      = "k8s.io"
	toolkitRuntime = "nvidia-container-runtime"
	// paramsHook is a hook of the toolkit that fails if the container has no
	// /proc/driver/nvidia, so the benchmark disables it.
	paramsHook = "disable-device-node-modification"
	// wrappedRunc gives containers a /proc/driver/nvidia, at the cost of an extra hook.
	wrappedRunc = "/usr/local/libexec/runc"
)

// host is the simulated GPU host, with a running containerd.
type host struct {
	ctx    context.Context
	client *containerd.Client
	rounds int
	// images holds the images that have been imported, by their number of libraries.
	images map[int]containerd.Image
	// count makes the ids of containers, execs and pods unique.
	count atomic.Int64
}

func setUp(o options, containerdConfig string) (*host, error) {
	err := errors.Join(o.programs.Install(), simgpu.HideDriver(), simgpu.Installer().Install(simgpu.Version), simgpu.Plug(8), simgpu.LoadDRM(0))
	for _, name := range []string{toolkitRuntime, "nvidia-ctk", "nvidia-cdi-hook"} {
		err = errors.Join(err, shell.Link("/usr/bin/"+name, filepath.Join(o.toolkit, name)))
	}
	toolkitConfig := fmt.Sprintf("[nvidia-container-runtime.modes.jit-cdi]\nnvcdi-disable-hooks = [%q]\n", paramsHook)
	err = errors.Join(err,
		shell.WriteFile("/etc/nvidia-container-runtime/config.toml", toolkitConfig, 0o644),
		shell.Link(wrappedRunc, filepath.Join(o.programs.Runc, "runc")),
		simgpu.WrapRunc(wrappedRunc))
	if err != nil {
		return nil, err
	}
	// The toolkit needs the device nodes and the host's linker cache to exist.
	for _, command := range [][]string{
		{"nvshim", "probe"},
		{"ldconfig"},
		{"nvidia-ctk", "cdi", "generate", "--output=/etc/cdi/nvidia.yaml", "--disable-hook=" + paramsHook},
	} {
		if _, err := shell.Run(command[0], command[1:]...); err != nil {
			return nil, err
		}
	}
	if _, err := node.StartContainerd(containerdConfig); err != nil {
		return nil, err
	}
	client, err := containerd.New(node.Address)
	if err != nil {
		return nil, err
	}
	h := &host{
		ctx:    namespaces.WithNamespace(context.Background(), namespace),
		client: client,
		rounds: o.rounds,
		images: map[int]containerd.Image{},
	}
	return h, h.describe()
}

// image imports an image with that many libraries, unless it has done so before.
func (h *host) image(libraries int) (containerd.Image, error) {
	if h.images[libraries] != nil {
		return h.images[libraries], nil
	}
	root, name := fmt.Sprint("/tmp/root", libraries), imageName(libraries)
	defer os.RemoveAll(root)
	err := errors.Join(
		image.Debian(root),
		simgpu.Stubs(root+simgpu.LibraryDir(), libraries),
		image.Ldconfig(root),
		node.Import(namespace, name, root, ocispec.ImageConfig{Cmd: []string{"check", "pause"}}))
	if err != nil {
		return nil, err
	}
	h.images[libraries], err = h.client.GetImage(h.ctx, name)
	return h.images[libraries], err
}

func imageName(libraries int) string {
	return fmt.Sprint("localhost/bench:", libraries)
}

// describe prints the hardware and the versions that the figures are from.
func (h *host) describe() error {
	text, err := shell.Run("sh", "-c", `sed -n 's/^model name\t: //p' /proc/cpuinfo | head -n 1
		uname -sr
		containerd --version | cut -d' ' -f1,3
		runc --version | head -n 1
		nvshim list | sed -n 's/^Files: *\([0-9]*\).*/\1 driver files/p'`)
	facts := strings.ReplaceAll(strings.TrimSpace(text), "\n", ", ")
	fmt.Printf("NVML and the GPUs are SIMULATED. %d cores, %s. %d rounds.\n", runtime.NumCPU(), facts, h.rounds)
	fmt.Println(describeCgroups())
	return err
}

// describeCgroups says which cgroups the containers get. On a machine that also
// mounts cgroup v1, cgroup v2 lacks the controllers that v1 uses.
func describeCgroups() string {
	if cgroups.Mode() != cgroups.Unified {
		return "Containers run on cgroup v1, with the cgroupfs driver."
	}
	text := "Containers run on cgroup v2, with the cgroupfs driver."
	missing := slices.DeleteFunc([]string{"cpu", "cpuset", "io", "memory", "pids"}, node.HasController)
	if len(missing) > 0 {
		text += fmt.Sprintf("\nThis machine's cgroup v2 LACKS these controllers: %s. The figures include creating"+
			"\nthe cgroup, moving into it and the eBPF device filter, but not the cost of those controllers.", strings.Join(missing, ", "))
	}
	return text
}

// withProc runs work with the simulated /proc/driver/nvidia in every container.
// Calls may be nested. No container may be starting when one begins or ends.
func withProc(work func() error) error {
	previous, err := os.Readlink(node.Runc)
	if err != nil {
		return err
	}
	if err := shell.Link(node.Runc, wrappedRunc); err != nil {
		return err
	}
	return errors.Join(work(), shell.Link(node.Runc, previous))
}
