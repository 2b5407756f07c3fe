//go:build integration

package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	namespace   = "default"
	debianImage = "localhost/debian:1"
	debianRoot  = "/tmp/debian"
	bundles     = "/run/containerd/io.containerd.runtime.v2.task/" + namespace
	// wrappedRunc is the real runc behind the test bed's wrapper. The runc on PATH is a
	// link to it, which a test may replace.
	wrappedRunc = "/usr/local/libexec/runc"

	// patience bounds a wait for something that is bound to happen.
	patience = 30 * time.Second
)

// host is a test's sandbox, with containerd running and the Debian-style image
// imported. When the test ends, its containers are removed, and the test fails if
// anything is left of them.
type host struct {
	*testing.T
	*require.Assertions
	ctx    context.Context
	daemon *node.Containerd
	client *containerd.Client
}

type hostConfig struct {
	sandbox  sandbox.Config
	noDriver bool
	// nvidia holds NVIDIA's driver, if the host is to run that in place of our own.
	nvidia simgpu.Packages
}

// onGPUHost runs test on a simulated GPU host that has just booted.
func onGPUHost(t *testing.T, test func(h *host)) {
	t.Helper()
	onHost(t, hostConfig{}, test)
}

// onPlainHost runs test on a host with no NVIDIA driver.
func onPlainHost(t *testing.T, test func(h *host)) {
	t.Helper()
	onHost(t, hostConfig{noDriver: true}, test)
}

// onEachCgroupVersion runs test on a GPU host with the machine's cgroups, which may
// be v1, and on one with cgroup v2.
func onEachCgroupVersion(t *testing.T, test func(h *host)) {
	t.Helper()
	t.Run("machine's cgroups", func(t *testing.T) { onGPUHost(t, test) })
	t.Run("cgroup v2", func(t *testing.T) { onHost(t, hostConfig{sandbox: sandbox.Config{CgroupV2: true}}, test) })
}

func onHost(t *testing.T, config hostConfig, test func(h *host)) {
	t.Helper()
	inSandbox(t, config.sandbox, func() {
		h := &host{T: t, Assertions: require.New(t), ctx: namespaces.WithNamespace(context.Background(), namespace)}
		t.Cleanup(h.checkLog)
		h.NoError(programs.Install())
		h.NoError(simgpu.HideDriver())
		h.NoError(errors.Join(shell.Link(wrappedRunc, filepath.Join(programs.Runc, "runc")), simgpu.WrapRunc(wrappedRunc), shell.Link(node.Runc, wrappedRunc)))
		switch {
		case config.nvidia != "":
			h.NoError(config.nvidia.Boot())
		case !config.noDriver:
			h.NoError(simgpu.Boot())
		}
		h.NoError(image.Debian(debianRoot))
		h.startContainerd(node.WithoutCRI)
		h.NoError(node.Import(namespace, debianImage, debianRoot, oci.ImageConfig{}))

		test(h)
		h.removeContainers()
		h.nothingLeft()
	})
}

func (h *host) startContainerd(config string) {
	h.Helper()
	var err error
	h.daemon, err = node.StartContainerd(config)
	h.NoError(err)
	if h.client == nil {
		h.client, err = containerd.New(node.Address)
		h.NoError(err)
	}
	h.eventually("containerd serves", func() bool {
		serving, _ := h.client.IsServing(h.ctx)
		return serving
	})
}

// containerdAtLeast takes the major, minor and patch numbers, or the first of them.
func (h *host) containerdAtLeast(wanted ...int) bool {
	h.Helper()
	version, err := h.client.Version(h.ctx)
	h.NoError(err)
	actual := make([]int, 3)
	_, err = fmt.Sscanf(strings.TrimPrefix(version.Version, "v"), "%d.%d.%d", &actual[0], &actual[1], &actual[2])
	h.NoError(err)
	return slices.Compare(actual, wanted) >= 0
}

// checkLog fails on a crash in a shim, which containerd only logs.
func (h *host) checkLog() {
	log := h.containerdLog()
	if strings.Contains(log, "DATA RACE") || strings.Contains(log, "panic:") || strings.Contains(log, "fatal error:") {
		h.T.Errorf("a program crashed or raced")
	}
	if h.Failed() {
		_, sinceBoot, _ := strings.Cut(log, "successfully booted")
		h.Logf("containerd's log ends:\n%s", sinceBoot[max(0, len(sinceBoot)-8000):])
	}
}

func (h *host) containerdLog() string {
	log, _ := os.ReadFile(node.LogFile)
	return string(log)
}

func (h *host) eventually(what string, condition func() bool) {
	h.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			h.Fatalf("waited in vain until %s", what)
		}
	}
}

func (h *host) eventuallyLogged(text string) {
	h.Helper()
	h.eventually("containerd logs "+text, func() bool { return strings.Contains(h.containerdLog(), text) })
}

// must runs a command on the host and returns its output.
func (h *host) must(name string, args ...string) string {
	h.Helper()
	output, err := shell.Run(name, args...)
	h.NoError(err)
	return output
}

func (h *host) read(path string) string {
	h.Helper()
	content, err := os.ReadFile(path)
	h.NoError(err)
	return string(content)
}

func (h *host) write(path, content string) {
	h.Helper()
	h.NoError(shell.WriteFile(path, content, 0o755))
}

func (h *host) configure(settings string) {
	h.Helper()
	h.write("/etc/containerd-shim-nvidia/config.toml", settings)
}

// copyOfDebian returns a root filesystem for the test to change.
func (h *host) copyOfDebian() string {
	h.Helper()
	root := filepath.Join(h.TempDir(), "root")
	h.must("cp", "-a", debianRoot, root)
	return root
}

// importRoot turns a root filesystem into an image and returns its name.
func (h *host) importRoot(root string) string {
	h.Helper()
	name := "localhost/custom:" + filepath.Base(filepath.Dir(root))
	h.NoError(node.Import(namespace, name, root, oci.ImageConfig{}))
	return name
}

// gpus returns the flag of `ctr run` that requests devices.
func gpus(devices string) string {
	return "--env=NVIDIA_VISIBLE_DEVICES=" + devices
}

// ctrRun runs `ctr run --rm` with our runtime. Flags, if any, come first; then the
// image, the container's id and the command.
func ctrRun(args ...string) (string, error) {
	command := []string{"run", "--rm", "--runtime", node.Runtime}
	if !node.HasController("cpu") {
		command = append(command, "--cpu-shares=0")
	}
	if !slices.Contains(args, onStockShim()[0]) {
		return shell.Run("ctr", append(command, args...)...)
	}
	// ctr discards the output that it has not read when the container ends. Our shim waits for it,
	// but the stock shim waits only for a log file.
	logFile, err := os.CreateTemp("", "output")
	if err != nil {
		return "", err
	}
	defer os.Remove(logFile.Name())
	defer logFile.Close()
	own, err := shell.Run("ctr", slices.Concat(command, []string{"--log-uri=file://" + logFile.Name()}, args)...)
	logged, readErr := io.ReadAll(logFile)
	if err != nil && len(logged) > 0 {
		err = fmt.Errorf("%w%s", err, logged)
	}
	return string(logged) + own, errors.Join(err, readErr)
}

// run is ctrRun for a container that must succeed.
func (h *host) run(args ...string) string {
	h.Helper()
	output, err := ctrRun(args...)
	h.NoError(err)
	return output
}

// refused is ctrRun for a container that must not start. It returns what ctr told
// the user, which must be one line, and checks that nothing is left.
func (h *host) refused(args ...string) string {
	h.Helper()
	output, err := ctrRun(args...)
	h.Error(err, output)
	h.Equal(1, strings.Count(strings.TrimSpace(output), "\n")+1, "lines in %q", output)
	h.nothingLeft()
	return output
}
