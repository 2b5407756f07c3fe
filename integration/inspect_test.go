//go:build integration

package integration

import (
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"

	cdiopts "github.com/containerd/containerd/v2/pkg/cdi"
	"github.com/containerd/containerd/v2/pkg/oci"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

// holders returns "container:GPU" for each line of `nvshim ps`.
func (h *host) holders() []string {
	h.Helper()
	var list struct {
		Containers []struct {
			ID      string
			Devices []struct{ Index string }
		}
	}
	h.NoError(json.Unmarshal([]byte(h.must("nvshim", "ps", "--json")), &list))
	all := []string{}
	for _, c := range list.Containers {
		for _, device := range c.Devices {
			all = append(all, c.ID+":"+device.Index)
		}
	}
	return all
}

func TestPsIsRightAfterExitsCrashesAndRestarts(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.Empty(h.holders())
		h.NoError(simgpu.Partition(3, slice4g))
		h.generateCDI(cdiFile)
		h.start(task{id: "plain"})
		h.start(task{id: "cdi", runtime: node.StockRuntime, spec: []oci.SpecOpts{cdiopts.WithCDIDevices("nvidia.com/gpu=3:0")}})
		exits, orphan := h.start(task{id: "exits", spec: withGPUs("0,1")}), h.start(task{id: "orphan", spec: withGPUs("2")})
		h.Equal([]string{"cdi:3:0", "exits:0", "exits:1", "orphan:2"}, h.holders())
		h.Regexp(fmt.Sprintf(`2 +%s +default +orphan +%d +-`, simgpu.GPUs()[2].UUID, orphan.Pid()), h.must("nvshim", "ps"))

		h.NoError(exits.Kill(h.ctx, syscall.SIGKILL))
		h.wait(exits)
		// Its pid goes to a later process.
		h.write(bundles+"/exits/init.pid", fmt.Sprint(h.daemon.Pid()))
		h.must("touch", "--date=-1 hour", bundles+"/exits/init.pid")
		h.daemon.Kill()
		h.NoError(syscall.Kill(shimOf(orphan), syscall.SIGKILL))
		h.Equal([]string{"cdi:3:0", "orphan:2"}, h.holders(), "a container runs on without containerd and its shim")

		h.startContainerd(node.WithoutCRI)
		h.Equal([]string{"cdi:3:0"}, h.holders())
	})
}

func TestExplainShowsWhatWasOrWouldBeGrantedAndChangesNothing(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.start(task{id: "trainer", spec: append(withGPUs("1"), oci.WithEnv([]string{"NVIDIA_REQUIRE_CUDA=cuda>=99"}))})
		h.configure("accept_env_when_unprivileged = false")
		h.start(task{id: "denied", spec: withGPUs("1")})
		state := func() string { return h.must("find", "/dev", bundles, views, "-printf", "%p %T@\n") }
		before := state()

		explanation := strings.Join(strings.Fields(h.must("nvshim", "explain", "train")), " ")
		for _, part := range []string{
			"got this when it was created", "Request: 1, from NVIDIA_VISIBLE_DEVICES", "unsatisfied condition: cuda>=99", "GPUs: 1 " + simgpu.GPUs()[1].UUID, "/dev/nvidia3 (195:3)",
			"/usr/lib/nvidia-host from " + views, "/proc/driver/nvidia/gpus/0000:1a:00.0", "/usr/bin/nvidia-smi -> /usr/lib/nvidia-host/bin/nvidia-smi",
		} {
			h.Contains(explanation, part)
		}
		h.Regexp(`left untouched\nDenied: .* accept_env_when_unprivileged`, h.must("nvshim", "explain", bundles+"/denied"))

		h.configure("")
		h.Contains(h.must("nvshim", "explain", "--json", "-e", "NVIDIA_VISIBLE_DEVICES=0", "-e", "NVIDIA_IMEX_CHANNELS=5"), `"path": "/dev/nvidia-caps-imex-channels/channel5"`)
		h.Regexp(`Refused: +unknown GPU "9"`, h.nvshimFails(3, "explain", "--env=NVIDIA_VISIBLE_DEVICES=9"))
		h.Contains(h.nvshimFails(1, "explain", "absent"), `no container has the id "absent"`)
		h.Contains(h.nvshimFails(2, "explain"), "or else give --env")
		h.Equal(before, state())
	})
}

func TestTextFromImagesAndPodsStaysText(t *testing.T) {
	onGPUHost(t, func(h *host) {
		const hostile = "\x1b]0;title\a\u009b2J\u202e\r"
		isText := func(output string) {
			h.Contains(output, "title")
			h.False(strings.ContainsAny(output, "\x1b\a\u009b\u202e\r"), "%q", output)
		}
		const cri = "io.kubernetes.cri."
		h.start(task{id: "c", spec: append(withGPUs("0"),
			oci.WithEnv([]string{"NVIDIA_REQUIRE_" + hostile + "=" + hostile}),
			oci.WithAnnotations(map[string]string{cri + "container-type": "container", cri + "sandbox-name": hostile + "\n0\tforged"}))})
		for _, args := range [][]string{{"ps"}, {"ps", "--json"}, {"explain", "c"}, {"explain", "c", "--json"}} {
			isText(h.must("nvshim", args...))
		}
		h.Equal(2, strings.Count(h.must("nvshim", "ps"), "\n"))
		h.removeContainers()

		isText(h.refusal(gpus(hostile)))
		root := h.copyOfDebian()
		h.write(root+"/etc/ld.so.conf.d/"+hostile+".conf", strings.Repeat("#", 2<<20))
		isText(h.refused(gpus("0"), "--rootfs", root, "c", "/bin/true"))
		isText(h.containerdLog())
	})
}
