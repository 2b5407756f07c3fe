//go:build integration

package integration

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
)

// onStockShim returns the flags of `ctr run` for containerd's own shim.
func onStockShim(flags ...string) []string {
	return append([]string{"--runtime=" + node.StockRuntime}, flags...)
}

func (h *host) linkOldNames() {
	h.Helper()
	for _, name := range []string{"nvidia-container-cli", "nvidia-container-runtime-hook", "nvidia-container-runtime"} {
		h.NoError(shell.Link("/usr/local/bin/"+name, node.Shim))
	}
}

func TestCtrGpusGivesThoseGPUsWhateverTheImageSays(t *testing.T) {
	onGPUHost(t, func(h *host) {
		if h.containerdAtLeast(2, 3) {
			h.must("nvshim", "cdi", "generate", "--output=/var/run/cdi/nvshim.yaml")
		} else {
			h.linkOldNames()
			h.Contains(h.refusal(onStockShim("--gpus=0")...), "select the runtime io.containerd.nvidia.v2")
			h.Contains(h.refusal("--gpus=9"), `unknown GPU "9" in --gpus`)
		}
		h.Equal("nvidia0 nvidia2\n195:3: denied (EPERM)\n"+driverLoaded, h.sh(listGPUNodes+"; check mknod 195:3; "+loadDriver, "--gpus=0", "--gpus=2", gpus("all")))
	})
}

func TestTheWrapperServesTheStockShim(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.linkOldNames()
		for _, name := range []string{"nvshim-runc", "nvidia-container-runtime"} {
			binary := "--runc-binary=" + name
			h.Equal("nvidia3\n"+driverLoaded, h.sh(listGPUNodes+";"+loadDriver, onStockShim(binary, gpus("1"), env("NVIDIA_REQUIRE_CUDA=cuda>=99"))...))
			h.Contains(h.refusal(onStockShim(binary, gpus("9"))...), `OCI runtime create failed: unknown GPU "9" in NVIDIA_VISIBLE_DEVICES`)
		}
		h.eventuallyLogged("unsatisfied condition: cuda>=99")

		h.configure("probe_timout = 1")
		h.Equal("plain\n", h.sh("echo plain", onStockShim("--runc-binary=nvshim-runc")...))
		h.configure("version = 1\nruntimes = runsc")
		h.Contains(h.refusal(onStockShim("--runc-binary=nvshim-runc")...), "config.toml, line 2")
		h.must("nvshim-runc", "list")
		h.must("nvshim-runc", "delete", "--force", "absent")
		other := h.wrapRunc("/opt/other-runc")
		h.configure(`runtimes = ["absent", "nvshim-runc", "/opt/other-runc"]`)
		h.Equal("nvidia3\n", h.sh(listGPUNodes, onStockShim("--runc-binary=nvshim-runc", gpus("1"))...))
		h.Len(other.calls("create"), 1)
	})
}

func TestTheWrapperKeepsToTheKubernetesPolicy(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(os.MkdirAll("/var/lib/kubelet/device-plugins", 0o755))
		kubelet := h.restartWithCRI(criBase + "[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc.options]\nBinaryName = \"nvshim-runc\"\n")
		log, err := kubelet.runPod("runc", "all", "sh", "-c", listGPUNodes)
		h.NoError(err)
		h.Contains(log, "nvidia[0-9]*")
		h.eventuallyLogged("has no allocation")

		h.configure(`trusted_namespaces = ["test"]`)
		log, err = kubelet.runPod("runc", "0", "sh", "-c", listGPUNodes)
		h.NoError(err)
		h.Contains(log, "nvidia2")
	})
}

// bundleFor returns a bundle as Podman or a person would make one.
func (h *host) bundleFor(script string) (dir string, setRequest func(devices string)) {
	h.Helper()
	root := h.copyOfDebian()
	dir = filepath.Dir(root)
	h.must("runc", "spec", "--bundle", dir)
	return dir, func(devices string) {
		var spec specs.Spec
		h.NoError(json.Unmarshal([]byte(h.read(dir+"/config.json")), &spec))
		spec.Root.Path, spec.Process.Terminal, spec.Process.Rlimits = "root", false, nil
		spec.Process.Args, spec.Process.Env = []string{"sh", "-c", script}, []string{"PATH=/usr/bin", "NVIDIA_VISIBLE_DEVICES=" + devices}
		config, err := json.Marshal(spec)
		h.NoError(err)
		h.write(dir+"/config.json", string(config))
	}
}

func TestTheWrapperRunsABundleAgainWithOnlyItsNewRequest(t *testing.T) {
	onGPUHost(t, func(h *host) {
		dir, setRequest := h.bundleFor(listGPUNodes)
		for _, c := range [][2]string{{"0", "nvidia2\n"}, {"0", "nvidia2\n"}, {"1", "nvidia3\n"}, {"void", "nvidia[0-9]*\n"}} {
			setRequest(c[0])
			// Podman passes no environment.
			h.Equal(c[1], h.must("env", "-i", "-C", dir, node.Wrapper, "--root", "/run/test", "run", "by-hand"))
		}
		h.NotContains(h.read(dir+"/config.json"), "/nvidia")
	})
}

func TestTheWrapperPassesOnWhatOnlyANewerRuntimeKnows(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.write("/opt/newer-runc", "#!/bin/sh\necho \"$*\"\ncat\n")
		h.configure(`runtimes = ["/opt/newer-runc"]`)
		dir, setRequest := h.bundleFor("true")
		for _, args := range []string{"create --bundle " + dir + " --new c", "--new value create --newer value --bundle " + dir + " c"} {
			setRequest("0")
			h.Equal(args+"\n", h.must(node.Wrapper, strings.Fields(args)...))
			h.Contains(h.read(dir+"/config.json"), `"/dev/nvidia2"`)
			setRequest("void")
			h.must(node.Wrapper, strings.Fields(args)...)
			h.NotContains(h.read(dir+"/config.json"), `"/dev/nvidia2"`)
		}

		const resources = `{"devices": [{"allow": true}], "new": {"limit": 9223372036854775807}}`
		h.write("/tmp/resources.json", resources)
		h.Equal("update --new --resources - c\n"+`{"new":{"limit":9223372036854775807}}`,
			h.must(node.Wrapper, "update", "--new", "--resources", "/tmp/resources.json", "c"))
		h.Equal(resources, h.read("/tmp/resources.json"))
	})
}

func TestTheWrapperLeavesTheBundleAloneOnAMistake(t *testing.T) {
	onGPUHost(t, func(h *host) {
		dir, setRequest := h.bundleFor("true")
		setRequest("0")
		before := h.read(dir + "/config.json")
		h.write("/tmp/broken/config.json", `{"process": `)
		for _, c := range []struct{ name, args, complaint string }{
			{"a new flag may swallow the bundle", "create --new --bundle=" + dir + " c", `cannot tell whether the unknown flag "--new" takes a value`},
			{"crun would read another spec", "create -b " + dir + " --config other.json c", "keep the spec in the bundle's config.json"},
			{"the resources of an update are damaged", "update -r /tmp/broken/config.json c", "cannot read the resources of the update"},
			{"there is no id", "create -b " + dir, "create takes one container id"},
			{"the folder is not a bundle", "restore -b " + dir + "/root c", "is not a bundle"},
			{"the spec is damaged", "run --bundle=/tmp/broken c", "parse /tmp/broken/config.json"},
		} {
			h.runCase(c.name, func() {
				log := h.TempDir() + "/log.json"
				output, err := exec.Command(node.Wrapper, append([]string{"--log", log, "--log-format=json"}, strings.Fields(c.args)...)...).CombinedOutput()
				h.Error(err)
				h.Contains(string(output), c.complaint)
				var entry struct{ Level, Msg string }
				h.NoError(json.Unmarshal([]byte(h.read(log)), &entry))
				h.Equal("error "+strings.TrimSpace(string(output)), entry.Level+" "+entry.Msg)
			})
		}
		h.Contains(h.must(node.Wrapper, "create", "--bundle", dir, "--help"), "runc create")
		h.Equal(before, h.read(dir+"/config.json"))
		h.Equal(h.must("runc", "features"), h.must(node.Wrapper, "features"))
	})
}
