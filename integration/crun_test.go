//go:build integration && engines

package integration

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

var crunFolders = flag.String("cruns", "", "folders that each have a bin/crun, separated by spaces")

// oldSpecVersion suits Debian's crun, which refuses later versions whatever fields they use.
const oldSpecVersion = "1.0.2"

// route is one way in which a container gets GPUs from an OCI runtime.
type route struct {
	name string
	// shim is the runtime's name in containerd, and binary its BinaryName option.
	shim, binary string
	cdi          bool
}

func routesTo(ociRuntime string) []route {
	return []route{
		{name: "the shim", shim: node.Runtime, binary: ociRuntime},
		{name: "nvshim-runc", shim: node.StockRuntime, binary: node.Wrapper},
		{name: "CDI", shim: node.StockRuntime, binary: ociRuntime, cdi: true},
	}
}

// task describes a container that asks for GPU 1, whose node is /dev/nvidia3.
func (r route) task(opts ...oci.SpecOpts) task {
	request := withGPUs("1")
	if r.cdi {
		request = []oci.SpecOpts{cdiopts.WithCDIDevices("nvidia.com/gpu=1")}
	}
	opts = append(opts, withSpec(func(spec *specs.Spec) { spec.Version = oldSpecVersion }))
	return task{id: nextExecID(), runtime: r.shim, runtimeOptions: &runcoptions.Options{BinaryName: r.binary}, spec: slices.Concat(opts, request)}
}

// onCrunHost runs test on a GPU host, and passes it the path of each version of crun.
func onCrunHost(t *testing.T, test func(h *host, cruns []string)) {
	t.Helper()
	onCrunHostWith(t, false, test)
}

func onCrunHostWith(t *testing.T, onlyCgroupV2 bool, test func(h *host, cruns []string)) {
	t.Helper()
	folders := strings.Fields(*crunFolders)
	onHost(t, hostConfig{sandbox: sandbox.Config{Shared: folders, CgroupV2: onlyCgroupV2}}, func(h *host) {
		h.NotEmpty(folders, "use make test-engines")
		var cruns []string
		for _, folder := range folders {
			path := "/usr/local/bin/" + filepath.Base(folder)
			h.NoError(errors.Join(shell.Link(path, folder+"/bin/crun"), simgpu.WrapRunc(path)))
			cruns = append(cruns, path)
		}
		test(h, cruns)
	})
}

// onEachRoute runs test as a case for each route to each OCI runtime.
func (h *host) onEachRoute(ociRuntimes []string, test func(route)) {
	for _, ociRuntime := range ociRuntimes {
		h.configure(fmt.Sprintf("runtimes = [%q]", ociRuntime))
		for _, r := range routesTo(ociRuntime) {
			h.runCase(filepath.Base(ociRuntime)+" through "+r.name, func() { test(r) })
		}
	}
}

// outputOf runs a container to its end.
func (h *host) outputOf(t task, script string) string {
	h.Helper()
	var output buffer
	t.script, t.io = script, output.asOutput()
	running := h.start(t)
	// On the stock shim, Delete would discard the output that has not been read yet.
	h.wait(running)
	running.IO().Wait()
	h.Zero(h.finish(running), output.String())
	return output.String()
}

func TestEngineCrunGivesContainersTheirGPU(t *testing.T) {
	for _, kind := range []string{"view", "one mount per file"} {
		t.Run(kind, func(t *testing.T) {
			onCrunHost(t, func(h *host, cruns []string) {
				if kind != "view" {
					h.NoError(sandbox.Mount("tmpfs", views, "tmpfs", unix.MS_NOEXEC, ""))
				}
				h.generateCDI(cdiFile)
				const (
					script = loadDriver + "; " + listGPUNodes + "; check open /dev/nvidia3; read first </proc/driver/nvidia/params; echo $first;" +
						"for folder in /etc /usr/lib/nvidia-host; do (: >$folder/new) 2>/dev/null && echo $folder is writable; done; true"
					expected = driverLoaded + "nvidia3\n/dev/nvidia3: allowed\nModifyDeviceFiles: 0\n"
				)
				h.onEachRoute(cruns, func(r route) {
					h.Equal(expected, h.outputOf(r.task(oci.WithRootFSReadonly()), script))
				})
				// make/crun.mk says why only this build can run a user namespace.
				h.onEachRoute([]string{"/usr/local/bin/debian-crun"}, func(r route) {
					h.Equal(expected+"/etc is writable\n", h.outputOf(h.inUserNamespace(r.task()), script))
				})
			})
		})
	}
}

func TestEngineCrunsHookLeavesAVolumeAloneThatTheImageRedirects(t *testing.T) {
	onCrunHost(t, func(h *host, cruns []string) {
		h.installFullDriver()
		h.NoError(simgpu.LoadDRM(renderGroup))
		// Beside an old engine, the hook changes the mode of the container's nodes.
		h.installOldPodman()
		h.generateCDI(cdiFile)
		h.NoError(os.RemoveAll("/dev/dri/by-path"))
		hostsNodes := func() string { return h.must("find", "/dev/dri", "-printf", "%p %m\n") }
		before := hostsNodes()

		// The link makes the volume land on the container's /dev, which the spec does not show.
		root := h.copyOfDebian()
		h.NoError(os.Symlink("/", root+"/host"))
		image := h.importRoot(root)
		volume := specs.Mount{Source: "/dev", Destination: "/host/dev", Type: "bind", Options: []string{"rbind"}}
		for _, crun := range cruns {
			h.runCase(filepath.Base(crun), func() {
				throughCDI := route{shim: node.StockRuntime, binary: crun, cdi: true}
				container := throughCDI.task(oci.WithUIDGID(1000, 1000), oci.WithMounts([]specs.Mount{volume}))
				container.image = image
				output := h.outputOf(container, "check open /dev/dri/renderD129")
				h.Equal(before, hostsNodes())
				h.Equal("/dev/dri/renderD129: Permission denied\n", output)
			})
		}
	})
}

func TestEngineCrunAndRuncKeepDeviceAccessThroughAnUpdate(t *testing.T) {
	onCrunHost(t, func(h *host, cruns []string) {
		h.generateCDI(cdiFile)
		gpu := simgpu.GPUs()[1]
		h.allocate(gpu, &api.ContainerAllocateResponse{Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": gpu.UUID}})
		h.onEachRoute(append(cruns, node.Runc), func(r route) {
			defer h.removeContainers()
			container := r.task()
			if !r.cdi {
				// The policy adds the allocated GPU to this pod, and takes the other one away.
				container.spec = slices.Concat(container.spec, withGPUs(gpu.UUID),
					[]oci.SpecOpts{asPod("default", "p"), oci.WithLinuxDevice("/dev/nvidia2", "rwm")})
			}
			running := h.start(container)
			// CRI sends all resources of the spec that containerd stored, which lacks our edits.
			stored, err := running.Spec(h.ctx)
			h.NoError(err)
			const limit = 100 << 20
			if node.HasController("memory") {
				stored.Linux.Resources.Memory = &specs.LinuxMemory{Limit: new(int64(limit))}
			}
			h.NoError(running.Update(h.ctx, containerd.WithResources(stored.Linux.Resources)))

			var output buffer
			survey := shellProcess(gpusAndDriver)
			survey.Capabilities = stored.Process.Capabilities
			h.Zero(h.finish(h.startExec(running, survey, output.asOutput())))
			h.Equal("3 driver\n", output.String())
			if node.HasController("memory") {
				actual, _ := h.memoryLimitAndKills(running)
				h.EqualValues(limit, actual)
			}
		})
	})
}

func TestEngineCrunOpensAGroupsNodesOnlyInsideTheContainer(t *testing.T) {
	onCrunHost(t, func(h *host, cruns []string) {
		h.installFullDriver()
		h.NoError(simgpu.LoadDRM(renderGroup))
		h.installOldPodman()
		h.generateCDI(cdiFile)
		const render = "/dev/dri/renderD129"
		asUser := oci.WithUIDGID(1000, 1000)
		volume := oci.WithMounts([]specs.Mount{{Type: "bind", Source: "/dev/dri", Destination: "/dev/dri", Options: []string{"rbind"}}})
		for _, crun := range cruns {
			throughCDI := route{shim: node.StockRuntime, binary: crun, cdi: true}
			h.Equal(render+": allowed\n", h.outputOf(throughCDI.task(asUser), "check open "+render), crun)
			h.NoError(os.Remove(render))
			h.Equal("660\n", h.outputOf(throughCDI.task(asUser, volume), "stat -c %a "+render), crun)
		}
	})
}

func TestEngineCrunEndsAPausedContainerAtSIGKILL(t *testing.T) {
	onCrunHost(t, func(h *host, cruns []string) {
		for _, crun := range cruns {
			paused := h.start(routesTo(crun)[0].task())
			h.NoError(paused.Pause(h.ctx))
			h.NoError(paused.Kill(h.ctx, unix.SIGKILL))
			h.Equal(137, h.finish(paused), crun)
		}
	})
}

func TestEngineCrunPassesOnWhyTheHookFailed(t *testing.T) {
	onCrunHost(t, func(h *host, cruns []string) {
		h.generateCDI(cdiFile)
		root := h.copyOfDebian()
		h.NoError(errors.Join(os.RemoveAll(root+"/etc/ld.so.cache"), os.MkdirAll(root+"/etc/ld.so.cache/folder", 0o755)))
		broken, err := h.client.GetImage(h.ctx, h.importRoot(root))
		h.NoError(err)
		const sentence = `cannot add the NVIDIA driver to the container \(.*ld.so.cache.*\): repair that path in the image`
		h.onEachRoute(cruns, func(r route) {
			defer h.removeContainers()
			container := r.task()
			container.container = []containerd.NewContainerOpts{containerd.WithNewSnapshot(container.id, broken)}
			_, err := h.tryCreate(h.ctx, container)
			h.Error(err)
			h.Regexp("OCI runtime create failed: "+sentence, err.Error())
		})

		h.runCase("a person who runs nvshim-runc reads it on the terminal", func() {
			h.configure(fmt.Sprintf("runtimes = [%q]", cruns[0]))
			dir, setRequest := h.bundleFor("true")
			setRequest("0")
			config := regexp.MustCompile(`"ociVersion":"[^"]*"`).ReplaceAllString(h.read(dir+"/config.json"), `"ociVersion":"`+oldSpecVersion+`"`)
			h.write(dir+"/config.json", config)
			h.NoError(errors.Join(os.RemoveAll(dir+"/root"), os.Rename(root, dir+"/root")))
			const log = "/tmp/shared.log"
			h.write(log, "")
			output, err := shell.Run(node.Wrapper, "--log", log, "run", "--bundle", dir, "by-hand")
			h.Error(err)
			h.Regexp(sentence, output)
			h.Regexp(sentence+"(.|\n)*error executing hook", h.read(log), "a log that is not one container's keeps crun's lines too")
		})
	})
}
