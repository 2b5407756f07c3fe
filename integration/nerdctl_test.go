//go:build integration && engines

package integration

import (
	"errors"
	"flag"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

var (
	nerdctlFolder     = flag.String("nerdctl", "", "folder with nerdctl")
	rootlesskitFolder = flag.String("rootlesskit", "", "folder with rootlesskit")
)

func onNerdctlHost(t *testing.T, test func(h *host)) {
	t.Helper()
	onHost(t, hostConfig{sandbox: sandbox.Config{Shared: []string{*nerdctlFolder, *rootlesskitFolder}}}, func(h *host) {
		h.NoError(errors.Join(
			shell.Link("/usr/local/bin/nerdctl", *nerdctlFolder+"/nerdctl"),
			shell.Link("/usr/local/bin/rootlesskit", *rootlesskitFolder+"/rootlesskit"),
			os.RemoveAll("/etc/nerdctl")))
		test(h)
	})
}

func nerdctlRun(flags ...string) []string {
	return slices.Concat([]string{"nerdctl", "run", "--rm", "--pull=never", "--network=none"}, flags)
}

const nerdctlComposeFile = `services:
  demo:
    image: ` + debianImage + `
    container_name: demo
    command: [check, pause]
    network_mode: none
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
`

func TestEngineNerdctlAsRoot(t *testing.T) {
	onNerdctlHost(t, func(h *host) {
		root := h.root()
		h.runCase("the shim needs no set-up", func() {
			run := nerdctlRun("--runtime", node.Runtime, gpus("0"))
			h.Equal(firstGPUWorks(simgpu.Version)+"195:3: denied (EPERM)\n", root.inContainer(run, useFirstGPU+"; check mknod 195:3"))
		})
		h.runCase("--gpus needs the CDI file", func() {
			h.Contains(root.refusedBy(nerdctlRun("--gpus", "all")), "no known GPU vendor found in CDI specs")
			h.Regexp("^warn nerdctl: there is no CDI file .* => run nvshim install --cdi\n$", h.diagnose())
		})
		h.installCDI()
		h.Regexp("ok +nerdctl +--gpus works through CDI", h.must("nvshim", "doctor"))
		for _, c := range []struct{ name, gpus, nodes string }{
			{"all gives every GPU", "all", allGPUNodes},
			{"a count gives the first GPUs", "2", "nvidia2 nvidia3\n"},
			{"a list gives those GPUs", `"device=2,3"`, "nvidia0 nvidia1\n"},
			{"a UUID gives that GPU", "device=" + simgpu.GPUs()[1].UUID, "nvidia3\n"},
		} {
			h.runCase(c.name, func() {
				h.Equal(c.nodes+driverLoaded, root.inContainer(nerdctlRun("--gpus", c.gpus), listGPUNodes+";"+loadDriver))
			})
		}
		h.runCase("a compose file reserves a GPU", func() {
			h.write("/tmp/project/compose.yaml", nerdctlComposeFile)
			compose := []string{"compose", "--file=/tmp/project/compose.yaml"}
			defer root.must("nerdctl", append(compose, "down")...)
			root.must("nerdctl", append(compose, "up", "--detach")...)
			h.Equal(firstGPUWorks(simgpu.Version), root.must("nerdctl", "exec", "demo", "sh", "-c", useFirstGPU))
			root.must("nerdctl", "kill", "demo")
		})
		h.runCase("under the shim, --gpus overrides the variable", func() {
			run := nerdctlRun("--runtime", node.Runtime, "--gpus", "device=0", gpus("all"))
			h.Equal(firstGPUWorks(simgpu.Version), root.inContainer(run, useFirstGPU))
		})
	})
}

// inRootlesskit gives containerd the user's own folders, at the paths that root's containerd uses.
const inRootlesskit = `set -e
for pair in /run/containerd="$XDG_RUNTIME_DIR" /var/lib/containerd="$HOME/.local/share" /etc/containerd="$HOME/.config"; do
	place=${pair%%=*} own=${pair#*=}/containerd
	rm -f $place
	mkdir -p $place "$own"
	mount --bind "$own" $place
done
echo "$0" >/etc/containerd/config.toml
exec containerd`

// startRootlessContainerd sets up the same namespaces as nerdctl's containerd-rootless.sh, except
// that the network stays the sandbox's.
func (h *host) startRootlessContainerd(user account) (stop func()) {
	h.Helper()
	var log buffer
	daemon := user.command("rootlesskit", "--state-dir="+aliceRuntimeDir+"/containerd-rootless", "--net=host", "--detach-netns",
		"--copy-up=/etc", "--copy-up=/run", "--copy-up=/var/lib", "--propagation=rslave", "sh", "-c", inRootlesskit, node.WithoutCRI)
	daemon.Stdout, daemon.Stderr = &log, &log
	h.NoError(daemon.Start())
	h.Cleanup(func() {
		if h.Failed() {
			h.Log(log.String())
		}
	})
	h.eventuallyPrints(&log, "successfully booted")
	return func() {
		h.NoError(errors.Join(daemon.Process.Signal(syscall.SIGTERM), daemon.Wait()))
		h.NotContains(log.String(), "/dev/char")
	}
}

func TestEngineNerdctlRootless(t *testing.T) {
	onNerdctlHost(t, func(h *host) {
		alice := h.addAlice(*nerdctlFolder, *rootlesskitFolder)
		stop := h.startRootlessContainerd(alice)
		const archive = "/tmp/debian.tar"
		packed, err := image.Pack(debianRoot, oci.ImageConfig{})
		h.NoError(err)
		h.NoError(packed.WriteArchive(archive, debianImage))
		alice.must("nerdctl", "load", "--input", archive)
		shim, throughCDI := nerdctlRun("--runtime", node.Runtime, gpus("0")), nerdctlRun("--gpus", "device=0")
		h.followsTheHost(alice, shim, throughCDI)

		// rootlesskit shows only those entries of /run and /var/lib that exist when it starts.
		h.installCDI()
		stop()
		stop = h.startRootlessContainerd(alice)
		h.runCase("a link lets her use root's CDI file", func() {
			h.NoError(os.RemoveAll(aliceRuntimeDir + "/cdi"))
			alice.must("ln", "-s", "/var/run/cdi", aliceHome+"/.config/cdi")
			h.Equal(allGPUNodes+driverLoaded, alice.inContainer(nerdctlRun("--gpus", "all"), listGPUNodes+";"+loadDriver))
		})
		h.runCase("ps and explain find her container, which has root's view", func() {
			id := strings.TrimSpace(alice.must("nerdctl", "run", "--detach", "--pull=never", "--network=none", "--runtime", node.Runtime, gpus("0"), debianImage, "check", "pause"))
			defer alice.must("nerdctl", "rm", "--force", id)
			h.Regexp(simgpu.GPUs()[0].UUID+" +default +"+id[:12], alice.must("nvshim", "ps"))
			explanation := alice.must("nvshim", "explain", id[:12])
			h.Contains(explanation, "/usr/lib/nvidia-host from "+views)
			h.NotContains(explanation, "Warnings:")
		})
		h.obeysTheNodesMode(alice, shim, throughCDI)
		stop()
	})
}
