//go:build integration

package integration

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// lastingPod is a pod that runs until it is removed.
type lastingPod struct {
	criClient
	config               *cri.PodSandboxConfig
	sandbox, containerID string
	devices              string
	attempts             uint32
}

// startPod starts a pod in the namespace test, with devices as its NVIDIA_VISIBLE_DEVICES. The pod's name is also its UID.
func (c criClient) startPod(name, handler, devices string) *lastingPod {
	c.h.Helper()
	p := &lastingPod{criClient: c, devices: devices, config: &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: name, Namespace: "test", Uid: name},
		Linux:    &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: withoutPodNetwork()}},
	}}
	sandbox, err := c.runtime.RunPodSandbox(c.h.ctx, &cri.RunPodSandboxRequest{Config: p.config, RuntimeHandler: handler})
	c.h.NoError(err)
	p.sandbox = sandbox.GetPodSandboxId()
	c.h.NoError(p.restartContainer())
	return p
}

func withoutPodNetwork() *cri.NamespaceOption {
	return &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
}

// restartContainer replaces the pod's container with a new one, as kubelet does.
func (p *lastingPod) restartContainer() error {
	if p.containerID != "" {
		if _, err := p.runtime.StopContainer(p.h.ctx, &cri.StopContainerRequest{ContainerId: p.containerID}); err != nil {
			return err
		}
	}
	p.attempts++
	created, err := p.runtime.CreateContainer(p.h.ctx, &cri.CreateContainerRequest{PodSandboxId: p.sandbox, SandboxConfig: p.config, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "main", Attempt: p.attempts},
		Image:    &cri.ImageSpec{Image: pauseImage},
		Envs:     []*cri.KeyValue{{Key: "NVIDIA_VISIBLE_DEVICES", Value: []byte(p.devices)}},
		Linux:    &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: withoutPodNetwork()}},
	}})
	if err != nil {
		return err
	}
	p.containerID = created.GetContainerId()
	_, err = p.runtime.StartContainer(p.h.ctx, &cri.StartContainerRequest{ContainerId: p.containerID})
	return err
}

func (p *lastingPod) exec() error {
	_, err := p.runtime.ExecSync(p.h.ctx, &cri.ExecSyncRequest{ContainerId: p.containerID, Cmd: []string{"true"}})
	return err
}

func (p *lastingPod) remove() {
	p.h.Helper()
	_, err := p.runtime.StopPodSandbox(p.h.ctx, &cri.StopPodSandboxRequest{PodSandboxId: p.sandbox})
	p.h.NoError(err)
	_, err = p.runtime.RemovePodSandbox(p.h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: p.sandbox})
	p.h.NoError(err)
}

// restartUnder restarts containerd with the config that is on disk, and waits until it serves CRI again.
func (c criClient) restartUnder() {
	c.h.Helper()
	c.h.daemon.Kill()
	c.h.startContainerd(c.h.read(mainConfig))
	c.h.eventually("CRI serves", func() bool {
		_, err := c.runtime.Status(c.h.ctx, &cri.StatusRequest{})
		return err == nil
	})
}

// exitInUse is the status of an uninstall that running containers stop.
const exitInUse = 3

func TestTheInstalledHandlerStaysWhileAPodNeedsIt(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.write(mainConfig, criBase)
		h.must("nvshim", "install", "--default")
		kubelet := h.restartWithCRI(h.read(mainConfig))
		named, withGPU := kubelet.startPod("named", "nvidia", ""), kubelet.startPod("gpu\x1b", "", "0")
		plain, onRunc := kubelet.startPod("plain", "", ""), kubelet.startPod("stock", "runc", "0")
		installed := h.snapshot("/etc/containerd") + h.read(installState)

		const list = `need what would be removed:\n  pod test/gpu\\x1b +has GPUs\n  pod test/named +names the handler\n`
		h.Regexp("^These are running, and "+list+"Nothing was changed. Drain the node(?s:.*)uninstall --force --restart", h.nvshimFails(exitInUse, "uninstall", "--restart"))
		h.Regexp(`(?s)\n-.*runtime_type.*`+list, h.nvshimFails(exitInUse, "uninstall", "--dry-run"))
		var result struct {
			Applied, Refused bool
			Dependents       []struct {
				ID, PodName           string
				NamesHandler, HasGPUs bool
			}
		}
		encoded, _ := exec.Command("nvshim", "uninstall", "--json").Output()
		h.NoError(json.Unmarshal(encoded, &result))
		h.Equal(fmt.Sprintf("{false true [{%s gpu\x1b false true} {%s named true false}]}", withGPU.sandbox, named.sandbox), fmt.Sprint(result))
		h.Regexp(`pod test/named .*\n  pod test/plain\nNothing`, h.nvshimFails(exitInUse, "uninstall", "--check"))

		h.daemon.Kill()
		h.Contains(h.nvshimFails(exitInUse, "uninstall"), "cannot tell which pods use the handler, as no containerd is running")
		h.Equal(installed, h.snapshot("/etc/containerd")+h.read(installState))
		kubelet.restartUnder()

		h.Contains(h.must("nvshim", "uninstall", "--force"), "must be recreated:\n  pod test/gpu")
		h.Equal(criBase, h.read(mainConfig))
		h.Contains(h.nvshimFails(exitInUse, "uninstall", "--restart"), "pod test/named", "the restart is what takes the handler away")
		h.Contains(h.must("nvshim", "uninstall", "--force"), "run: systemctl restart containerd")
		kubelet.restartUnder()
		h.Equal("Nothing to change.\n", h.must("nvshim", "uninstall"))

		h.ErrorContains(named.restartContainer(), `"nvidia"`, "the refusal has a reason")
		h.NoError(errors.Join(plain.exec(), plain.restartContainer(), plain.exec()), "a pod under the old default needs only the programs")
		named.remove()
		withGPU.remove()
		h.Contains(h.nvshimFails(exitInUse, "uninstall", "--check"), "pod test/plain")
		plain.remove()
		h.Equal("No running container needs the set-up or the programs.\n", h.must("nvshim", "uninstall", "--check"))
		onRunc.remove()
	})
}

// offThePath is where the chart's installer puts the programs.
const offThePath = "/opt/nvshim/bin/"

func (h *host) moveProgramsOffThePath() {
	h.Helper()
	h.NoError(errors.Join(shell.Copy(offThePath+filepath.Base(node.Shim), node.Shim), shell.Copy(offThePath+"nvshim", node.Nvshim), os.Remove(node.Shim)))
}

func TestPodsOutliveBothChangesOfADefaultInstalledOffThePath(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.moveProgramsOffThePath()
		h.write(mainConfig, criBase)
		kubelet := h.restartWithCRI(criBase)
		earlier := kubelet.startPod("earlier", "", "")
		h.must(offThePath+"nvshim", "install", "--default")
		kubelet.restartUnder()
		h.NoError(errors.Join(earlier.restartContainer(), earlier.exec()))
		later := kubelet.startPod("later", "", "")
		h.must("nvshim", "uninstall")
		kubelet.restartUnder()
		for _, p := range []*lastingPod{earlier, later} {
			h.NoError(errors.Join(p.exec(), p.restartContainer(), p.exec()))
			p.remove()
		}
		// The later pod's new container ran under a stock shim of its own. containerd 2.x takes that for
		// the sandbox's shim, and so 2.2 leaves it running, and 2.4 leaves its socket.
		_, _ = shell.Run("pkill", "-KILL", "-f", "containerd-shim-runc-v2 .*-id "+later.containerID)
		h.must("rm", "-f", fmt.Sprintf("/run/containerd/s/%x", sha256.Sum256([]byte(filepath.Join("/run/containerd/containerd.sock", criNamespace, later.sandbox)))))
	})
}

func TestAnyPodUnderTheDefaultNeedsAHandlerOfOurTypeInstalledOffThePath(t *testing.T) {
	onPlainHost(t, func(h *host) {
		const dir = offThePath
		h.moveProgramsOffThePath()
		h.write(mainConfig, criBase)
		h.must(dir+"nvshim", "install", "--default")
		// Earlier releases wrote the handler in this form.
		h.must("sed", "-i", `/# .*nvshim/,$ s/io.containerd.runc.v2/io.containerd.nvidia.v2/`, mainConfig)
		kubelet := h.restartWithCRI(h.read(mainConfig))
		plain := kubelet.startPod("plain", "", "")
		h.Contains(h.nvshimFails(exitInUse, "uninstall"), "pod test/plain")
		h.NoError(shell.Link(node.Shim, dir+filepath.Base(node.Shim)))
		h.must("nvshim", "uninstall")
		h.NoError(os.Remove(node.Shim))
		kubelet.restartUnder()
		h.ErrorContains(plain.restartContainer(), "binary not installed", "the refusal has a reason")
		h.NoError(shell.Link(node.Shim, dir+filepath.Base(node.Shim)))
		h.NoError(errors.Join(plain.restartContainer(), plain.exec()), "a link on containerd's PATH is enough")

		h.must("sh", "-c", "cd "+dir+" && cp containerd-shim-nvidia-v2 new && mv new containerd-shim-nvidia-v2")
		output, _ := shell.Run(dir+"nvshim", "uninstall", "--check")
		h.Contains(output, "pod test/plain", "an upgrade does not hide the pod")
		plain.remove()
	})
}

func TestTheInstalledCDIFileAndProgramsStayWhileAContainerNeedsThem(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.must("nvshim", "install", "--cdi", "--old-names")
		h.start(task{id: "stock", runtime: node.StockRuntime})
		h.start(task{id: "shim"})
		h.start(task{id: "cdi", runtime: node.StockRuntime, spec: []oci.SpecOpts{cdiopts.WithCDIDevices("nvidia.com/gpu=1")}})
		for id, wrapper := range map[string]string{"wrapper": "nvshim-runc", "oldname": "/usr/local/bin/nvidia-container-runtime"} {
			h.must("ctr", "run", "--detach", "--null-io", "--cpu-shares=0", "--runc-binary", wrapper, debianImage, id, "check", "pause")
		}

		const cdiAndLink = `removed:\n  container default/cdi +has GPUs\n  container default/oldname\n`
		h.Regexp(cdiAndLink+"Nothing was changed. Stop those containers(?s:.*)--force", h.nvshimFails(exitInUse, "uninstall"))
		h.FileExists(cdiFile)
		h.Regexp(cdiAndLink+"  container default/shim\n  container default/wrapper\nNothing", h.nvshimFails(exitInUse, "uninstall", "--check"))

		const damaged = bundles + "/stock/config.json"
		h.write(damaged, "{")
		h.Contains(h.nvshimFails(exitInUse, "uninstall"), "cannot tell what the running container stock needs")
		h.Contains(h.must("nvshim", "uninstall", "--force", "--dry-run"), "Running containers may need what is removed")

		h.removeContainers()
		h.must("nvshim", "uninstall")
		h.NoFileExists(cdiFile)
	})
}

// asServedByToolkit makes a running container look as NVIDIA's toolkit leaves it, with the GPUs of
// the given minors. Its hook only makes the nodes. Its CDI modes put them in the spec, and overwrite the request.
func (p *lastingPod) asServedByToolkit(byHook bool, minors ...int64) {
	h, bundle := p.h, filepath.Dir(bundles)+"/"+criNamespace+"/"+p.containerID
	h.Helper()
	var spec specs.Spec
	h.NoError(json.Unmarshal([]byte(h.read(bundle+"/config.json")), &spec))
	spec.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: "/usr/bin/nvidia-container-runtime-hook"}}}
	if !byHook {
		spec.Hooks = &specs.Hooks{CreateContainer: []specs.Hook{{Path: "/usr/bin/nvidia-cdi-hook"}}}
		spec.Process.Env = slices.DeleteFunc(spec.Process.Env, func(entry string) bool { return strings.HasPrefix(entry, "NVIDIA_") })
	}
	for _, minor := range minors {
		path := fmt.Sprint("/dev/nvidia", minor)
		h.must("mknod", "/proc/"+h.read(bundle+"/init.pid")+"/root"+path, "c", "195", fmt.Sprint(minor))
		if !byHook {
			spec.Linux.Devices = append(spec.Linux.Devices, specs.LinuxDevice{Path: path, Type: "c", Major: 195, Minor: minor})
			spec.Linux.Resources.Devices = append(spec.Linux.Resources.Devices, specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(195)), Minor: &minor, Access: "rwm"})
		}
	}
	encoded, err := json.Marshal(spec)
	h.NoError(err)
	h.write(bundle+"/config.json", string(encoded))
}

func TestADryRunOfInstallListsThePodsThatWillLoseGPUs(t *testing.T) {
	onGPUHost(t, func(h *host) {
		kubelet := h.restartWithCRI(criBase)
		h.Contains(h.must("nvshim", "install", "--dry-run"), "No running pod will lose GPUs")

		first := simgpu.GPUs()[0]
		h.allocate(first, &api.ContainerAllocateResponse{Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": first.UUID}})
		h.configure(`trusted_pods = ["test/trusted"]`)
		start := func(name, devices string, byHook bool, minors ...int64) *lastingPod {
			pod := kubelet.startPod(name, "", devices)
			pod.asServedByToolkit(byHook, minors...)
			return pod
		}
		allocated := start("p", first.UUID, false, 2)
		for _, pod := range []*lastingPod{
			start("exporter-x7k2p", "all", true, 0, 1, 2, 3),
			start("web-5d8f7c9b4d-zq6lm", "1", false, 3),
			start("trusted", "all", false, 0, 1, 2, 3),
			start("refused-by-the-hook", "all", true),
			start("from-a-mount", "", true, 1),
		} {
			defer pod.remove()
		}

		const setting = `trusted_pods = ["test/trusted", "test/exporter-*", "test/web-*"]`
		output := h.must("nvshim", "install", "--dry-run")
		h.Regexp(`recreated:\n  pod test/exporter-x7k2p\n  pod test/from-a-mount +even if it is trusted.*\n  pod test/web-5d8f7c9b4d-zq6lm\nThis setting`, output)
		h.Contains(output, "\n  "+setting+"\n")
		h.Contains(output, `  settings: {trusted_pods: ["test/trusted", "test/exporter-*", "test/web-*"]}`)
		h.Equal(criBase, h.read(mainConfig))

		h.write("/tmp/next.toml", setting)
		h.NotContains(h.must("sh", "-c", "cat /tmp/next.toml | nvshim install --dry-run --settings=/dev/stdin"), "test/web")
		h.Contains(h.nvshimFails(1, "install", "--dry-run", "--settings=/tmp/nxet.toml"), "does not exist")
		h.Contains(h.nvshimFails(2, "install", "--settings=/tmp/next.toml"), "needs --dry-run")

		h.configure(setting)
		allocated.remove()
		defer start("p", "all", false, 0, 1, 2, 3).remove()
		var result struct {
			LosingGPUs struct {
				Pods []struct {
					PodName     string
					KeptByTrust bool
				}
				TrustedPods []string
			}
		}
		h.NoError(json.Unmarshal([]byte(h.must("nvshim", "install", "--dry-run", "--json")), &result))
		h.Equal("[{from-a-mount false} {p true}]", fmt.Sprint(result.LosingGPUs.Pods), "the setting works, and an allocation is a limit")
		h.Equal([]string{"test/trusted", "test/exporter-*", "test/web-*", "test/p"}, result.LosingGPUs.TrustedPods)

		h.configure("trusted_pod = []")
		h.Regexp("Cannot tell which running pods .* unknown key", h.must("nvshim", "install", "--dry-run"))
	})
}
