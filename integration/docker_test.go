//go:build integration && docker

package integration

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

var dockerFolder = flag.String("docker", "", "folder that Debian's docker.io is unpacked in")

func TestDockerGetsGPUsThroughTheWrapper(t *testing.T) {
	onHost(t, hostConfig{sandbox: sandbox.Config{Shared: []string{*dockerFolder}}}, func(h *host) {
		h.linkOldNames()
		h.NoError(errors.Join(
			os.Setenv("PATH", *dockerFolder+"/usr/bin:"+*dockerFolder+"/usr/sbin:"+os.Getenv("PATH")),
			os.Setenv("DOCKER_HOST", "unix:///run/docker.sock"),
			os.Setenv("DOCKER_CONFIG", h.TempDir()),
			sandbox.Mount("tmpfs", "/var/lib/docker", "tmpfs", 0, "")))
		h.write("/etc/docker/daemon.json", h.read("../contrib/docker/daemon.json"))
		var log buffer
		dockerd := exec.Command("dockerd", "--containerd", node.Address, "--iptables=false", "--ip-forward=false", "--bridge=none", "--oom-score-adjust=0")
		dockerd.Stdout, dockerd.Stderr = &log, &log
		h.NoError(dockerd.Start())
		h.Cleanup(func() {
			if h.Failed() {
				h.Log(log.String())
			}
		})
		h.eventuallyPrints(&log, "API listen on")
		h.must("sh", "-c", "tar -cC "+debianRoot+" . | docker import --change 'ENV NVIDIA_VISIBLE_DEVICES=all' - cuda")
		docker := func(script string, flags ...string) (string, error) {
			args := append([]string{"run", "--rm", "--network=none", "--security-opt=seccomp=unconfined"}, flags...)
			return shell.Run("docker", append(args, "cuda", "sh", "-c", script)...)
		}

		for _, c := range []struct{ name, flag, nodes string }{
			{"all gives every GPU", "--gpus=all", "nvidia0 nvidia1 nvidia2 nvidia3"},
			{"a count gives the first GPUs", "--gpus=2", "nvidia2 nvidia3"},
			{"a list gives those GPUs", `--gpus="device=2,3"`, "nvidia0 nvidia1"},
			{"the variable overrides the image's", "--env=NVIDIA_VISIBLE_DEVICES=1", "nvidia3"},
		} {
			h.runCase(c.name, func() {
				output, err := docker(listGPUNodes+";"+loadDriver, "--runtime=nvidia", c.flag)
				h.NoError(err)
				h.Equal(c.nodes+"\n"+driverLoaded, output)
			})
		}
		output, _ := docker("true", "--runtime=nvidia", "--gpus=device=9")
		h.Contains(output, `unknown GPU "9" in NVIDIA_VISIBLE_DEVICES`)
		output, _ = docker("true", "--gpus=all")
		h.Contains(output, "or nvshim-runc (docker run --runtime)")
		output, _ = docker(listGPUNodes)
		h.Equal("nvidia[0-9]*\n", output)

		// The wrapper must remove Docker's hook even when it gives the container no GPU.
		h.configure("accept_env_when_unprivileged = false")
		output, _ = docker(listGPUNodes, "--runtime=nvidia", "--gpus=all")
		h.Equal("nvidia[0-9]*\n", output)
		h.NoError(errors.Join(dockerd.Process.Signal(syscall.SIGTERM), dockerd.Wait()))
	})
}
