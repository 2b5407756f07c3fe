//go:build integration && engines

package integration

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

var (
	debianDocker = flag.String("debian-docker", "", "folder that Debian's docker.io is unpacked in")
	moby         = flag.String("moby", "", "folder with the newest dockerd")
	dockerClient = flag.String("docker-client", "", "folder with bin/docker and bin/docker-compose")
)

const (
	daemonJSON = "/etc/docker/daemon.json"
	// operatorsDaemonJSON lacks a final newline on purpose.
	operatorsDaemonJSON = "{\n\t\"iptables\": false, \"ip6tables\": false, \"ip-forward\": false,\n\t\"bridge\": \"none\"\n}"
	composeFile         = `services:
  app:
    image: cuda
    network_mode: none
    security_opt: [seccomp=unconfined]
    command: [sh, -c, "` + listGPUNodes + `"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
`
)

// onDockerHost runs test with the dockerd in the given folder installed, and not yet started.
func onDockerHost(t *testing.T, daemonFolder string, test func(h *host)) {
	t.Helper()
	onHost(t, hostConfig{sandbox: sandbox.Config{Shared: []string{*debianDocker, *moby, *dockerClient}}}, func(h *host) {
		h.NoError(errors.Join(
			os.Setenv("PATH", daemonFolder+":"+*dockerClient+"/bin:"+os.Getenv("PATH")+":"+*debianDocker+"/usr/bin"),
			os.Setenv("DOCKER_HOST", "unix:///run/docker.sock"),
			os.Setenv("DOCKER_CONFIG", "/tmp/docker"),
			shell.Link("/tmp/docker/cli-plugins/docker-compose", *dockerClient+"/bin/docker-compose"),
			sandbox.Mount("tmpfs", "/var/lib/docker", "tmpfs", 0, "")))
		h.write(daemonJSON, operatorsDaemonJSON)
		test(h)
	})
}

func (h *host) startDockerd(flags ...string) (stop func()) {
	h.Helper()
	var log buffer
	dockerd := exec.Command("dockerd", append([]string{"--containerd", node.Address}, flags...)...)
	dockerd.Stdout, dockerd.Stderr = &log, &log
	h.NoError(dockerd.Start())
	h.Cleanup(func() {
		if h.Failed() {
			h.Log(log.String())
		}
	})
	h.eventuallyPrints(&log, "API listen on")
	return func() { h.NoError(errors.Join(dockerd.Process.Signal(syscall.SIGTERM), dockerd.Wait())) }
}

func dockerRun(script string, flags ...string) (string, error) {
	args := append([]string{"run", "--rm", "--network=none", "--security-opt=seccomp=unconfined"}, flags...)
	return shell.Run("docker", append(args, "cuda", "sh", "-c", script)...)
}

func TestEngineDockerGetsGPUsAfterOneCommand(t *testing.T) {
	for _, engine := range []struct {
		name, folder, way string
		flags             []string
	}{
		// Root in a sandbox may not lower OOM scores, which the older dockerd does by default.
		{"Debian's dockerd", *debianDocker + "/usr/sbin", "the default runtime nvshim", []string{"--oom-score-adjust=0"}},
		{"the newest dockerd", *moby, "CDI", []string{"--feature=containerd-snapshotter=false"}},
	} {
		t.Run(engine.name, func(t *testing.T) {
			onDockerHost(t, engine.folder, func(h *host) {
				h.Regexp("^warn Docker: --gpus does not reach this runtime => run nvshim install --docker --restart\n$", h.diagnose())
				listing := func() string {
					return h.snapshot("/etc/containerd") + h.snapshot("/etc/docker/daemon.json") + h.must("ls", "/usr/local/bin")
				}
				original, containerds := listing(), h.snapshot("/etc/containerd")
				h.Contains(h.must("nvshim", "install", "--docker", "--dry-run"), `"nvidia": {"path": "`+node.Wrapper+`"}`)
				h.Equal(original, listing())
				h.Contains(h.must("nvshim", "install", "--docker"), "run: systemctl restart docker\n")
				h.Equal(containerds, h.snapshot("/etc/containerd"))

				stop := h.startDockerd(engine.flags...)
				h.Contains(h.must("nvshim", "install", "--docker"), "Nothing to change.\n")
				h.Regexp("ok +Docker +--gpus works through "+engine.way, h.must("nvshim", "doctor"))
				h.must("sh", "-c", "tar -cC "+debianRoot+" . | docker import --change 'ENV NVIDIA_VISIBLE_DEVICES=all' - cuda")
				h.runDockerCases()

				h.uninstallSparesDockersContainers()

				h.must("docker", "create", "--name=kept", "--runtime=nvidia", "cuda", "true")
				h.Contains(h.must("nvshim", "uninstall", "--docker"), "only once they are recreated: kept.")
				h.Equal(original, listing())
				h.NoFileExists(cdiFile)
				h.NoFileExists(installState)
				h.must("docker", "rm", "kept")
				stop()
			})
		})
	}
}

func (h *host) uninstallSparesDockersContainers() {
	start := func(flag string) string {
		return h.must("docker", "run", "--detach", "--network=none", "--security-opt=seccomp=unconfined", flag, "cuda", "check", "pause")[:12]
	}
	withGPU, named, stock := start("--gpus=1"), start("--runtime=nvidia"), start("--runtime=runc")
	installed := h.read(daemonJSON)
	for _, flag := range []string{"--docker", "--check"} {
		refusal := h.nvshimFails(exitInUse, "uninstall", flag)
		h.Contains(refusal, "container moby/"+withGPU)
		h.Contains(refusal, "container moby/"+named)
		h.NotContains(refusal, stock)
	}
	h.Equal(installed, h.read(daemonJSON))
	h.must("docker", "rm", "--force", withGPU, named, stock)
}

func (h *host) runDockerCases() {
	for _, c := range []struct{ name, flags, nodes string }{
		{"all gives every GPU", "--gpus=all", "nvidia0 nvidia1 nvidia2 nvidia3"},
		{"a count gives the first GPUs", "--gpus=2", "nvidia2 nvidia3"},
		{"a list gives those GPUs", `--gpus="device=2,3"`, "nvidia0 nvidia1"},
		{"the named runtime reads the variable", "--runtime=nvidia --env=NVIDIA_VISIBLE_DEVICES=1", "nvidia3"},
		{"the named runtime lets --gpus override the image", "--runtime=nvidia --gpus=device=1", "nvidia3"},
	} {
		h.runCase(c.name, func() {
			output, err := dockerRun(listGPUNodes+";"+loadDriver, strings.Fields(c.flags)...)
			h.NoError(err)
			h.Equal(c.nodes+"\n"+driverLoaded, output)
		})
	}
	h.runCase("the image's variable alone gives no GPU", func() {
		output, err := dockerRun(listGPUNodes)
		h.NoError(err)
		h.Equal("nvidia[0-9]*\n", output)
	})
	h.runCase("an unknown GPU is named", func() {
		output, _ := dockerRun("true", "--gpus=device=9")
		h.Regexp(`unknown GPU "9"|unresolvable CDI devices nvidia.com/gpu=9`, output)
	})
	h.runCase("a compose file gets its GPU", func() {
		h.write("/tmp/project/compose.yaml", composeFile)
		h.Contains(h.must("docker", "compose", "--project-directory=/tmp/project", "run", "--rm", "--no-TTY", "app"), "\nnvidia3\n")
	})
}

func TestEngineDockerWithoutCDIRespectsTheSettings(t *testing.T) {
	onDockerHost(t, *moby, func(h *host) {
		h.write(daemonJSON, strings.Replace(operatorsDaemonJSON, "{", `{"features": {"cdi": false, "containerd-snapshotter": false},`, 1))
		h.must("nvshim", "install", "--docker")
		h.NoFileExists(cdiFile)
		stop := h.startDockerd()
		h.must("sh", "-c", "tar -cC "+debianRoot+" . | docker import - cuda")
		output, err := dockerRun(listGPUNodes, "--gpus=device=1")
		h.NoError(err)
		h.Equal("nvidia3\n", output)
		output, _ = dockerRun("true", "--runtime=runc", "--gpus=all")
		h.Contains(output, "only a placeholder")

		// Docker runs a runtime that has arguments through a script.
		stop()
		h.write(daemonJSON, strings.Replace(h.read(daemonJSON), `nvshim-runc"`, `nvshim-runc", "runtimeArgs": ["--debug"]`, 1))
		stop = h.startDockerd()
		h.uninstallSparesDockersContainers()

		// The wrapper must remove Docker's hook even when it gives the container no GPU.
		h.configure("accept_env_when_unprivileged = false")
		output, _ = dockerRun(listGPUNodes, "--gpus=all")
		h.Equal("nvidia[0-9]*\n", output)
		stop()
	})
}
