//go:build integration

package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
)

const (
	nvidiasRuntime = "/usr/bin/nvidia-container-runtime"
	ownType        = `runtime_type = "` + node.Runtime + `"`
	criV2          = `plugins."io.containerd.grpc.v1.cri".containerd`
)

// hostFixture returns a containerd config in the shape of what a kind of host ships.
func (h *host) hostFixture(name string) string {
	h.Helper()
	h.write("/etc/base-spec.json", h.must("ctr", "oci", "spec"))
	return h.read("testdata/hosts/" + name + ".toml")
}

// kubeletsView is what kubelet asks containerd about the node.
type kubeletsView struct {
	cgroupDriver string
	// features holds those of each handler. The default handler is also listed under "".
	features map[string]string
}

// askAsKubelet restarts containerd with its present config, and asks it.
func (h *host) askAsKubelet() kubeletsView {
	h.Helper()
	h.daemon.Kill()
	h.startContainerd(h.read(mainConfig))
	conn, err := grpc.NewClient("unix://"+node.Address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	h.NoError(err)
	defer conn.Close()
	client := cri.NewRuntimeServiceClient(conn)
	var state *cri.StatusResponse
	h.eventually("CRI answers", func() bool {
		state, err = client.Status(h.ctx, &cri.StatusRequest{})
		return err == nil
	})
	view := kubeletsView{features: map[string]string{}}
	for _, handler := range state.GetRuntimeHandlers() {
		view.features[handler.GetName()] = fmt.Sprint(handler.GetFeatures())
	}
	// containerd 1.x leaves the cgroup driver to kubelet's own config.
	config, err := client.RuntimeConfig(h.ctx, &cri.RuntimeConfigRequest{})
	if status.Code(err) != codes.Unimplemented {
		h.NoError(err)
		view.cgroupDriver = config.GetLinux().GetCgroupDriver().String()
	}
	return view
}

// asksAnyRuntime reports whether containerd tells kubelet the features of a runtime type other than its own.
func (h *host) asksAnyRuntime() bool {
	return h.containerdAtLeast(2, 3, 4) || (h.containerdAtLeast(2, 2, 7) && !h.containerdAtLeast(2, 3))
}

func TestInstallChangesNothingThatContainerdTellsKubelet(t *testing.T) {
	onPlainHost(t, func(h *host) {
		// As the real program does, this stand-in passes the question about features on to runc.
		h.write(nvidiasRuntime, "#!/bin/sh\nexec runc \"$@\"\n")
		h.NoError(shell.Link("/opt/other-runc", node.Runc))
		const runc = "version = 2\n[" + criV2 + ".runtimes.runc]\nruntime_type = \"io.containerd.runc.v2\"\noptions.SystemdCgroup = true\n"
		const spareCrun = "[" + criV2 + ".runtimes.crun]\nruntime_type = \"io.containerd.runc.v2\"\noptions.BinaryName = \"/opt/other-runc\"\n"
		const dottedKeys = "version = 2\n" + criV2 + ".default_runtime_name = \"runc\"\n" +
			criV2 + ".runtimes.runc.runtime_type = \"io.containerd.runc.v2\"\n" + criV2 + ".runtimes.runc.options.SystemdCgroup = true\n"
		kubeadm := strings.Replace(h.must("containerd", "config", "default"), "SystemdCgroup = false", "SystemdCgroup = true", 1)
		is2 := h.containerdAtLeast(2, 0)
		canBeDefault := !is2 || h.asksAnyRuntime()

		for _, c := range []struct {
			name, config, flags string
			needs2, hasOwnType  bool
		}{
			{name: "EKS", config: h.hostFixture("eks"), flags: "--replace", needs2: true},
			{name: "AKS", config: h.hostFixture("aks"), needs2: true, hasOwnType: true},
			{name: "AKS without NVIDIA's runtime", config: h.hostFixture("aks"), flags: "--replace-all", needs2: true, hasOwnType: true},
			{name: "GKE", config: h.hostFixture("gke"), flags: "--default", hasOwnType: canBeDefault},
			{name: "kind", config: h.hostFixture("kind"), flags: "--default", hasOwnType: canBeDefault},
			{name: "kubeadm", config: kubeadm, flags: "--default", hasOwnType: canBeDefault},
			{name: "a spare handler without the option", config: runc + spareCrun, flags: "--default", hasOwnType: !is2},
			{name: "a default handler with options", config: runc + "options.NoNewKeyring = true\n", flags: "--default", hasOwnType: !is2 && h.containerdAtLeast(1, 7)},
			{name: "dotted keys", config: dottedKeys, flags: "--default", hasOwnType: canBeDefault},
		} {
			if c.needs2 && !is2 {
				continue
			}
			h.runCase(c.name, func() {
				h.NoError(os.RemoveAll(installState))
				h.write(mainConfig, c.config)
				before := h.askAsKubelet()
				install := strings.Fields("install " + c.flags)
				h.must("nvshim", install...)
				after := h.askAsKubelet()
				h.Equal(before.cgroupDriver, after.cgroupDriver)
				h.Subset(after.features, before.features)

				dump := h.dump(mainConfig)
				h.Equal(c.hasOwnType, strings.Contains(dump, ownType), dump)
				h.True(c.hasOwnType || strings.Contains(dump, node.Shim), dump)
				h.Contains(h.must("nvshim", install...), "Nothing to change.\n")
				h.must("nvshim", "uninstall")
				h.Equal(c.config, h.read(mainConfig))
			})
		}
	})
}

func TestAFlipOfTheCgroupDriverIsReportedAndMended(t *testing.T) {
	onPlainHost(t, func(h *host) {
		// This is what the first release made of the fixture.
		kept, replaced, _ := strings.Cut(h.hostFixture("eks"), "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.nvidia]")
		const header = `[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.nvidia]`
		commentedOut := strings.ReplaceAll("\n"+header+strings.TrimSuffix(replaced, "\n"), "\n", "\n#nvshim-was# ")
		h.write(mainConfig, kept+commentedOut+"\n# Added by `nvshim install`, up to its end mark.\n"+header+"\n"+ownType+"\n# End of what `nvshim install` added.\n")
		h.write("/etc/systemd/system/nodeadm-config.service", "[Service]\n")
		h.Equal("CGROUPFS", h.askAsKubelet().cgroupDriver)
		h.Regexp(`fail CRI: .* cgroup driver .* from systemd to cgroupfs => run nvshim install --restart`, h.diagnose())

		h.must("nvshim", "install")
		h.Equal("SYSTEMD", h.askAsKubelet().cgroupDriver)
		h.NotContains(h.diagnose(), "CRI:")
	})
}

func TestThePolicyHoldsWhenNVIDIAsDropInIsWrittenAgain(t *testing.T) {
	onGPUHost(t, func(h *host) {
		// This stand-in shows whether it has been run. The real program would add the GPUs that the pod names.
		h.write(nvidiasRuntime, "#!/bin/sh\ntouch /tmp/ran-nvidias\nexec runc \"$@\"\n")
		const dropIn = "/etc/containerd/conf.d/99-nvidia.toml"
		theirs := "version = 2\n" + nvidiasHandler + strings.ReplaceAll(strings.ReplaceAll(nvidiasHandler, ".nvidia", ".nvidia-cdi"), `runtime"`, `runtime.cdi"`)
		h.write(mainConfig, "imports = [\"/etc/containerd/conf.d/*.toml\"]\n"+criBase)
		h.write(dropIn, theirs)
		h.Regexp("the handler nvidia-cdi runs NVIDIA's runtime.*--replace-all", h.must("nvshim", "install", "--replace"))

		h.write(dropIn, theirs)
		h.startKubelet()
		log, err := h.restartWithCRI(h.read(mainConfig)).runPod("nvidia", "all", "sh", "-c", listGPUNodes)
		h.NoError(err)
		h.Contains(log, "nvidia[0-9]*")
		h.NoFileExists("/tmp/ran-nvidias")

		h.Regexp("warn pod policy: .*the handler nvidia names NVIDIA's runtime.*the handler nvidia-cdi runs NVIDIA's runtime.* => .*--replace;.*--replace-all", h.diagnose())
		h.Contains(h.nvshimFails(1, "install"), "pass --replace")
		h.NotContains(h.must("nvshim", "install", "--replace-all"), "NVIDIA's runtime")
		h.NotContains(h.dump(mainConfig), "nvidia-container-runtime")
		h.NotContains(h.diagnose(), "pod policy")
		h.Contains(h.must("nvshim", "install"), "Nothing to change.")
		h.must("nvshim", "uninstall")
		h.Equal(theirs, h.read(dropIn))
	})
}

func TestInstallRespectsWhatWasEditedAfterIt(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.runCase("a default that the operator changed stays", func() {
			h.write(mainConfig, h.hostFixture("kind")+strings.ReplaceAll(nvidiasHandler, ".nvidia", ".theirs"))
			h.must("nvshim", "install", "--default")
			h.write(mainConfig, strings.Replace(h.read(mainConfig), `name = "nvidia"`, `name = "test-handler"`, 1))
			h.must("nvshim", "install", "--replace-all")
			h.Contains(h.dump(mainConfig), `default_runtime_name = "test-handler"`)
			h.must("nvshim", "uninstall")
		})
		h.runCase("the original is kept if a tool has stripped the marks and overridden the handler", func() {
			h.write(mainConfig, h.hostFixture("gke"))
			h.must("nvshim", "install")
			h.write(mainConfig, "imports = ['/etc/containerd/conf.d/*.toml']\n"+h.mergeTOML(h.read(mainConfig), ""))
			h.write("/etc/containerd/conf.d/99-nvidia.toml", h.hostFixture("gke")+nvidiasHandler)
			h.Contains(h.must("nvshim", "uninstall"), "Remove it from "+mainConfig+" by hand")
			h.Contains(h.read(installState), "In the shape of a GKE node")
		})
	})
}
