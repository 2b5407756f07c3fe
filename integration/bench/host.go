package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// kind is a way to run a container.
type kind struct {
	name, runtime, binary string
	gpu, cdi              bool
}

var (
	stock      = kind{name: "Stock shim, no GPU", runtime: node.StockRuntime}
	stockCDI   = kind{name: "Stock shim + NVIDIA's CDI file", runtime: node.StockRuntime, gpu: true, cdi: true}
	toolkit    = kind{name: "Stock shim + nvidia-container-runtime", runtime: node.StockRuntime, binary: "nvidia-container-runtime", gpu: true}
	oursPlain  = kind{name: "This shim, no GPU", runtime: node.Runtime}
	ours       = kind{name: "This shim, GPU", runtime: node.Runtime, gpu: true}
	everyKind  = []kind{stock, stockCDI, toolkit, oursPlain, ours}
	imageSizes = []int{100, 1000, 10000}
)

const (
	// paramsHook of the toolkit fails without a /proc/driver/nvidia in the container.
	paramsHook = "disable-device-node-modification"
	// wrappedRunc gives containers that folder, at the cost of a hook.
	wrappedRunc = "/usr/local/libexec/runc"
)

type host struct {
	ctx    context.Context
	client *containerd.Client
	rounds int
	// images are by their number of libraries.
	images map[int]containerd.Image
	count  atomic.Int64
	chart  string
	// runc is the path of the real one.
	runc string
}

func setUp(programs node.Programs, toolkitDir string, rounds int) (*host, error) {
	runc := filepath.Join(programs.Runc, "runc")
	err := errors.Join(programs.Install(), simgpu.HideDriver(), simgpu.Installer().Install(simgpu.Version), simgpu.Plug(8), simgpu.LoadDRM(0))
	for _, name := range []string{"nvidia-container-runtime", "nvidia-ctk", "nvidia-cdi-hook"} {
		err = errors.Join(err, shell.Link("/usr/bin/"+name, filepath.Join(toolkitDir, name)))
	}
	err = errors.Join(err,
		shell.WriteFile("/etc/nvidia-container-runtime/config.toml", fmt.Sprintf("[nvidia-container-runtime.modes.jit-cdi]\nnvcdi-disable-hooks = [%q]\n", paramsHook), 0o644),
		shell.Link(wrappedRunc, runc), simgpu.WrapRunc(wrappedRunc))
	if err != nil {
		return nil, err
	}
	// The toolkit counts on the nodes and the host's linker cache being there.
	for _, command := range [][]string{{"nvshim", "probe"}, {"ldconfig"}, {"nvidia-ctk", "cdi", "generate", "--output=/etc/cdi/nvidia.yaml", "--disable-hook=" + paramsHook}} {
		if _, err := shell.Run(command[0], command[1:]...); err != nil {
			return nil, err
		}
	}
	if _, err := node.StartContainerd(node.WithoutCRI); err != nil {
		return nil, err
	}
	h := &host{ctx: namespaces.WithNamespace(context.Background(), "default"), rounds: rounds, runc: runc, images: map[int]containerd.Image{}}
	if h.client, err = containerd.New(node.Address); err != nil {
		return nil, err
	}
	for _, size := range imageSizes {
		if err := h.addImage(size); err != nil {
			return nil, err
		}
	}
	return h, h.describe()
}

func (h *host) addImage(libraries int) (err error) {
	root, name := fmt.Sprint("/tmp/root", libraries), fmt.Sprint("localhost/bench:", libraries)
	defer os.RemoveAll(root)
	err = errors.Join(image.Debian(root), simgpu.Stubs(root+simgpu.LibraryDir(), libraries), image.Ldconfig(root), node.Import("default", name, root, ocispec.ImageConfig{}))
	if err == nil {
		h.images[libraries], err = h.client.GetImage(h.ctx, name)
	}
	return err
}

func (h *host) describe() error {
	text, err := shell.Run("sh", "-c", `sed -n 's/^model name\t: //p' /proc/cpuinfo | head -n 1; uname -sr; containerd --version | cut -d' ' -f1,3
		runc --version | head -n 1; nvshim list | sed -n 's/^Files: *\([0-9]*\).*/\1 driver files/p'`)
	fmt.Printf("NVML and the GPUs are SIMULATED. %d cores, %s. %d rounds.\n", runtime.NumCPU(), strings.ReplaceAll(strings.TrimSpace(text), "\n", ", "), h.rounds)
	return err
}

// job is one container to run.
type job struct {
	kind
	libraries int
	devices   string
}

// container is ready for its task.
type container struct {
	*host
	containerd.Container
	kind
	task containerd.Task
}

// prepare does what is not timed.
func (h *host) prepare(j job, command ...string) (*container, error) {
	id, rootImage := fmt.Sprint("c", h.count.Add(1)), h.images[j.libraries]
	spec := []oci.SpecOpts{oci.WithImageConfig(rootImage), oci.WithProcessArgs(command...)}
	if j.cdi {
		spec = append(spec, cdiopts.WithCDIDevices("nvidia.com/gpu="+j.devices))
	} else if j.gpu {
		spec = append(spec, oci.WithEnv([]string{"NVIDIA_VISIBLE_DEVICES=" + j.devices}))
	}
	created, err := h.client.NewContainer(h.ctx, id, containerd.WithNewSnapshot(id, rootImage), containerd.WithNewSpec(spec...),
		containerd.WithRuntime(j.runtime, &runcoptions.Options{BinaryName: j.binary}))
	return &container{host: h, Container: created, kind: j.kind}, err
}

func timed(work func() error) (time.Duration, error) {
	begun := time.Now()
	err := work()
	return time.Since(begun), err
}

func (c *container) start(output io.Writer) (err error) {
	if c.task, err = c.NewTask(c.ctx, cio.NewCreator(cio.WithStreams(nil, output, io.Discard))); err != nil {
		return err
	}
	return c.task.Start(c.ctx)
}

// finish waits for a process, which must end with the given status, and deletes it.
func (h *host) finish(p containerd.Process, expected uint32) error {
	exited, err := p.Wait(h.ctx)
	if err != nil {
		return err
	}
	if exit := <-exited; exit.ExitCode() != expected {
		return errors.Join(fmt.Errorf("%s ended with %d", p.ID(), exit.ExitCode()), exit.Error())
	}
	_, err = p.Delete(h.ctx)
	return err
}

func (c *container) stop() error {
	if err := c.task.Kill(c.ctx, syscall.SIGKILL); err != nil {
		return err
	}
	return c.finish(c.task, 128+uint32(syscall.SIGKILL))
}

// remove lets containerd's own clean-up end, so that it falls in no other sample.
func (c *container) remove() error {
	defer time.Sleep(30 * time.Millisecond)
	return c.Delete(c.ctx, containerd.WithSnapshotCleanup)
}

// withProc runs work with the simulated /proc/driver/nvidia in every container.
func (h *host) withProc(work func() error) error {
	if err := shell.Link(node.Runc, wrappedRunc); err != nil {
		return err
	}
	return errors.Join(work(), shell.Link(node.Runc, h.runc))
}

// verify makes sure that a kind gives its containers what it is timed for.
func (h *host) verify(j job) error {
	script := "test ! -e /dev/nvidiactl"
	if j.gpu {
		script = "check load libcuda.so.1 && case $(nvidia-smi) in *UUID*) ;; *) exit 1;; esac"
	}
	c, err := h.prepare(j, "sh", "-c", script)
	if err == nil {
		err = h.withProc(func() error { return c.start(io.Discard) })
	}
	if err == nil {
		err = errors.Join(h.finish(c.task, 0), c.remove())
	}
	if err != nil {
		return fmt.Errorf("%s: %w", j.name, err)
	}
	return nil
}
