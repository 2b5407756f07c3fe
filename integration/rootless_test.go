//go:build integration && engines

package integration

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"nvshim/integration/internal/simgpu"
)

const (
	useFirstGPU = listGPUNodes + "; check open /dev/nvidia2 /dev/nvidiactl /dev/nvidia-uvm; " + loadDriver +
		"; nvidia-smi; read -r first </proc/driver/nvidia/params; echo $first"
	allGPUNodes = "nvidia0 nvidia1 nvidia2 nvidia3\n"
)

// firstGPUWorks is what useFirstGPU prints in a container that was given GPU 0.
func firstGPUWorks(version string) string {
	gpu := simgpu.GPUs()[0]
	return "nvidia2\n/dev/nvidia2: allowed\n/dev/nvidiactl: allowed\n/dev/nvidia-uvm: allowed\n" + driverLoaded +
		fmt.Sprintf("Simulated nvidia-smi %s, driver %[1]s\nGPU 0: %s (UUID: %s)\nModifyDeviceFiles: 0\n", version, gpu.Model, gpu.UUID)
}

// inContainer runs a script in the Debian-style image, and returns its standard output. run is an
// engine's command up to the image.
func (a account) inContainer(run []string, script string) string {
	a.h.Helper()
	// On the stock shim, nerdctl discards the output that it has not read when the container ends. So
	// the container marks the end of its output with a NUL, and waits for an answer.
	script = "(" + script + `) </dev/null; status=$?; printf '\0'; read -r answer; exit $status`
	var stderr strings.Builder
	cmd := a.command(run[0], slices.Concat(run[1:], []string{"--interactive", debianImage, "sh", "-c", script})...)
	cmd.Stderr = &stderr
	stdin, stdinErr := cmd.StdinPipe()
	stdout, stdoutErr := cmd.StdoutPipe()
	a.h.NoError(errors.Join(stdinErr, stdoutErr, cmd.Start()))
	output, readErr := bufio.NewReader(stdout).ReadString(0)
	_, writeErr := io.WriteString(stdin, "\n")
	a.h.NoError(errors.Join(readErr, writeErr, stdin.Close(), cmd.Wait()), "%s\n%s%s", run, output, &stderr)
	// The engines log there too. Our warnings have the container's id.
	a.h.NotRegexp("level=warning.* id=", stderr.String())
	return strings.TrimSuffix(output, "\x00")
}

// refusedBy is inContainer for a container that must not start.
func (a account) refusedBy(run []string) string {
	a.h.Helper()
	return a.fails(run[0], slices.Concat(run[1:], []string{debianImage, "sh", "-c", ":"})...)
}

// installCDI runs the set-up command for the engines that read CDI files.
func (h *host) installCDI() {
	h.Helper()
	h.must("nvshim", "install", "--cdi")
}

// followsTheHost takes a host from its boot to a driver upgrade, and starts a rootless engine's
// containers at each stage. Both commands ask for GPU 0: the first through our runtime, and the
// second through a CDI file in the user's runtime folder.
func (h *host) followsTheHost(user account, throughRuntime, throughOwnCDI []string) {
	bothWork := func(version string) {
		h.Equal(firstGPUWorks(version), user.inContainer(throughRuntime, useFirstGPU))
		user.must("nvshim", "cdi", "generate", "--output", aliceRuntimeDir+"/cdi/nvshim.yaml")
		h.Equal(firstGPUWorks(version), user.inContainer(throughOwnCDI, useFirstGPU))
	}
	// Engines put a backslash before each quote, or several.
	const needsRoot = `.*run \\*"sudo nvshim probe\\*" once after each boot`
	h.runCase("a missing module needs root", func() { h.Regexp("nvidia-uvm "+needsRoot, user.refusedBy(throughRuntime)) })
	h.NoError(simgpu.LoadUVM(simgpu.UVMMajor))
	h.runCase("missing nodes need root", func() { h.Regexp("/dev/nvidiactl "+needsRoot, user.refusedBy(throughRuntime)) })
	h.makeNodes(0, 0o666)
	h.runCase("it works although root has never probed", func() {
		bothWork(simgpu.Version)
		h.NoDirExists(rootsState)
	})
	h.runCase("a warm start does not probe", func() {
		before := simgpu.Inits()
		user.inContainer(throughRuntime, ":")
		h.Equal(before, simgpu.Inits())
	})
	h.must("nvshim", "probe")
	h.runCase("it works after root has probed", func() { bothWork(simgpu.Version) })
	h.upgradeDriver()
	h.runCase("it works although root's inventory is stale", func() { bothWork(newVersion) })
}

// obeysTheNodesMode gives the nodes to a group. Each command asks a rootless engine for GPU 0.
func (h *host) obeysTheNodesMode(user account, runs ...[]string) {
	h.NoError(os.MkdirAll("/sys/module/nvidia_modeset", 0o755))
	h.must("nvshim", "probe")
	h.runCase("a node for displays that the container cannot open does not stop it", func() {
		for _, group := range []int{gpuGroup, gpuGroup + 1} {
			h.NoError(simgpu.MakeNode("/dev/nvidia-modeset", simgpu.Major, 254, group, 0o660))
			for _, run := range runs {
				h.Contains(user.must(run[0], slices.Concat(run[1:], []string{debianImage, "nvidia-smi"})...), simgpu.GPUs()[0].UUID)
			}
		}
	})
	for _, c := range []struct {
		name    string
		group   int
		acl     bool
		refusal string
	}{
		{name: "a group that she is not in is refused", group: gpuGroup + 1, refusal: "this user may not open /dev/nvidia"},
		{name: "a group that the container would lose is refused", group: gpuGroup, refusal: "only through a group, which a rootless container loses"},
		{name: "her own group works", group: aliceID},
		{name: "the ACL that the refusal recommends works", group: gpuGroup, acl: true},
	} {
		h.runCase("on nodes of mode 0660, "+c.name, func() {
			h.makeNodes(c.group, 0o660)
			h.NoError(simgpu.MakeNode("/dev/nvidia-modeset", simgpu.Major, 254, c.group, 0o660))
			if c.acl {
				h.followRemedy(user.refusedBy(runs[0]), "setfacl")
			}
			for _, run := range runs {
				if c.refusal == "" {
					h.Equal(firstGPUWorks(simgpu.ModuleVersion()), user.inContainer(run, useFirstGPU))
				} else {
					h.Contains(user.refusedBy(run), c.refusal)
				}
			}
		})
	}
}
