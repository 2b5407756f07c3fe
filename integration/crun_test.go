//go:build integration && engines

package integration

import (
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

var crunFolders = flag.String("cruns", "", "folders that each have a bin/crun, separated by spaces")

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
	// Debian's crun refuses later versions of the spec, whatever fields they use.
	opts = append(opts, withSpec(func(spec *specs.Spec) { spec.Version = "1.0.2" }))
	return task{id: nextExecID(), runtime: r.shim, runtimeOptions: &runcoptions.Options{BinaryName: r.binary}, spec: slices.Concat(opts, request)}
}

// onCrunHost runs test on a GPU host, and passes it the path of each version of crun.
func onCrunHost(t *testing.T, cgroupV2 bool, test func(h *host, cruns []string)) {
	t.Helper()
	folders := strings.Fields(*crunFolders)
	onHost(t, hostConfig{sandbox: sandbox.Config{Shared: folders, CgroupV2: cgroupV2}}, func(h *host) {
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
	h.Zero(h.finish(h.start(t)), output.String())
	return output.String()
}

func TestEngineCrunGivesContainersTheirGPU(t *testing.T) {
	for _, kind := range []string{"view", "one mount per file"} {
		t.Run(kind, func(t *testing.T) {
			onCrunHost(t, false, func(h *host, cruns []string) {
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
