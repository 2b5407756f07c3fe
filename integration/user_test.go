//go:build integration

package integration

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/simgpu"
)

const (
	aliceID         = 4321
	aliceHome       = "/home/alice"
	aliceRuntimeDir = "/run/user/4321"
	aliceState      = aliceRuntimeDir + "/containerd-shim-nvidia"
	rootsState      = "/run/containerd-shim-nvidia"
	// gpuGroup owns the device nodes in the tests that restrict them.
	gpuGroup = 44

	needsRootOnce = `run "sudo nvshim probe" once after each boot`
)

// account runs commands as root or as an ordinary user.
type account struct {
	h *host
	// credential is nil for root.
	credential *syscall.Credential
	env        []string
}

func (h *host) root() account {
	return account{h: h, env: os.Environ()}
}

// addAlice adds a user who is logged in, and who belongs to gpuGroup. The given folders of the
// machine become reachable for her.
func (h *host) addAlice(folders ...string) account {
	h.Helper()
	h.write("/etc/passwd", fmt.Sprintf("root:x:0:0::/root:/bin/sh\nalice:x:%d:%[1]d::%s:/bin/sh\n", aliceID, aliceHome))
	h.write("/etc/group", fmt.Sprintf("root:x:0:\nvideo:x:%d:alice\nalice:x:%d:\n", gpuGroup, aliceID))
	h.write("/etc/subuid", "alice:100000:65536\n")
	h.write("/etc/subgid", "alice:100000:65536\n")
	for _, folder := range []string{aliceHome, aliceRuntimeDir} {
		h.NoError(sandbox.Mount("tmpfs", folder, "tmpfs", 0, fmt.Sprintf("mode=700,uid=%d,gid=%[1]d", aliceID)))
	}
	// The checkout may be in somebody's private home. The parts that the sandbox shares with the
	// machine are read-only.
	for _, folder := range append(folders, programs.Runc, programs.Containerd) {
		for ; folder != "/"; folder = filepath.Dir(folder) {
			info, err := os.Stat(folder)
			h.NoError(err)
			if err := os.Chmod(folder, info.Mode()|0o001); !errors.Is(err, unix.EROFS) {
				h.NoError(err)
			}
		}
	}
	h.NoError(simgpu.CountInitsOfAllUsers())
	return account{
		h:          h,
		credential: &syscall.Credential{Uid: aliceID, Gid: aliceID, Groups: []uint32{aliceID, gpuGroup}},
		env:        []string{"PATH=/usr/local/bin:/usr/bin:/bin", "HOME=" + aliceHome, "USER=alice", "XDG_RUNTIME_DIR=" + aliceRuntimeDir},
	}
}

// with returns the account with further variables, which replace those of the same name.
func (a account) with(env ...string) account {
	a.env = slices.Concat(a.env, env)
	return a
}

func (a account) command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = "/", a.env, &syscall.SysProcAttr{Credential: a.credential}
	return cmd
}

// must returns all that a command prints, and fails the test unless the command succeeds.
func (a account) must(name string, args ...string) string {
	a.h.Helper()
	output, err := a.command(name, args...).CombinedOutput()
	a.h.NoError(err, "%s %s\n%s", name, strings.Join(args, " "), output)
	return string(output)
}

// fails is must for a command that has to fail.
func (a account) fails(name string, args ...string) string {
	a.h.Helper()
	output, err := a.command(name, args...).CombinedOutput()
	a.h.Error(err, "%s %s\n%s", name, strings.Join(args, " "), output)
	return string(output)
}

// makeNodes creates the nodes that CUDA needs, as a distribution's udev rules do.
func (h *host) makeNodes(group int, mode os.FileMode) {
	h.Helper()
	h.NoError(errors.Join(
		simgpu.MakeNode("/dev/nvidiactl", simgpu.Major, 255, group, mode),
		simgpu.MakeNode("/dev/nvidia-uvm", simgpu.UVMMajor, 0, 0, 0o666),
		simgpu.MakeNode("/dev/nvidia-uvm-tools", simgpu.UVMMajor, 1, 0, 0o666)))
	for _, gpu := range simgpu.GPUs() {
		h.NoError(simgpu.MakeNode(gpu.Node(), simgpu.Major, gpu.Minor, group, mode))
	}
}

// followRemedy runs, as root, the command that a message quotes and that starts with the given word.
func (h *host) followRemedy(message, word string) {
	h.Helper()
	// Engines put a backslash before each quote, or several.
	command := regexp.MustCompile(`"(?:sudo )?(` + word + ` [^"\\]*)`).FindStringSubmatch(message)
	h.NotNil(command, message)
	h.must("sh", "-c", strings.ReplaceAll(command[1], "USER", "alice"))
}

// upgradeDriver makes any stored inventory stale.
func (h *host) upgradeDriver() {
	h.Helper()
	h.NoError(errors.Join(
		simgpu.RemoveDriver(simgpu.Version, simgpu.LibraryDir()),
		simgpu.InstallDriver(newVersion, simgpu.LibraryDir()),
		simgpu.LoadModule(newVersion),
		simgpu.LoadUVM(simgpu.UVMMajor)))
}

func TestAnOrdinaryUserCanUseNvshim(t *testing.T) {
	onGPUHost(t, func(h *host) {
		alice := h.addAlice()
		first := simgpu.GPUs()[0]
		explain := []string{"explain", "--env=NVIDIA_VISIBLE_DEVICES=0"}

		h.runCase("a missing module needs root", func() {
			h.Regexp("nvidia-uvm .*"+needsRootOnce, alice.fails("nvshim", "list"))
		})
		h.NoError(simgpu.LoadUVM(simgpu.UVMMajor))
		h.runCase("missing nodes need root", func() {
			h.Regexp("/dev/nvidiactl .*"+needsRootOnce, alice.fails("nvshim", "list"))
		})
		h.makeNodes(0, 0o666)
		h.runCase("she probes once, and stores the result for herself", func() {
			before := simgpu.Inits()
			listing := alice.must("nvshim", "list")
			h.Contains(listing, first.UUID)
			h.Contains(listing, "mounted one by one because only root can build a view")
			h.NotContains(listing, "Warning")
			h.Contains(alice.must("nvshim", explain...), first.Node())
			h.Equal(before+1, simgpu.Inits())
			h.FileExists(aliceState + "/inventory.json")
			h.NoDirExists(rootsState)
			h.NoDirExists(views)
		})
		h.runCase("she can write a CDI file", func() {
			alice.must("nvshim", "cdi", "generate", "--output", aliceRuntimeDir+"/cdi/nvshim.yaml")
			h.Contains(h.read(aliceRuntimeDir+"/cdi/nvshim.yaml"), first.UUID)
		})
		h.runCase("without a runtime folder of her own, nothing is stored", func() {
			for _, folder := range []string{"", "relative", "/tmp", "/run/user/0"} {
				h.Contains(alice.with("XDG_RUNTIME_DIR="+folder).must("nvshim", "list"), first.UUID)
			}
			h.NoDirExists("/tmp/containerd-shim-nvidia")
		})
		h.runCase("a node of an earlier module load needs root", func() {
			h.NoError(simgpu.MakeNode("/dev/nvidia-uvm", simgpu.UVMMajor-20, 0, 0, 0o666))
			defer h.makeNodes(0, 0o666)
			h.Regexp("/dev/nvidia-uvm .*"+needsRootOnce, alice.fails("nvshim", explain...))
			h.Regexp("/dev/nvidia-uvm .*"+needsRootOnce, alice.fails("nvshim", "cdi", "generate", "--output", aliceHome+"/nvshim.yaml"))
		})
		h.runCase("a GPU that she may not open is named as such", func() {
			h.NoError(os.Chmod(first.Node(), 0o600))
			listing := alice.must("nvshim", "probe")
			h.Contains(listing, "unusable: this user may not open "+first.Node())
			h.Contains(listing, simgpu.GPUs()[1].UUID)
			h.NoError(os.Chmod(first.Node(), 0o666))
			alice.must("nvshim", "probe")
		})
		h.runCase("root ignores what she has stored", func() {
			stored := aliceState + "/inventory.json"
			h.write(stored, strings.ReplaceAll(h.read(stored), first.UUID, "GPU-forged"))
			h.Contains(alice.must("nvshim", "list"), "GPU-forged")
			before := h.snapshot(aliceState)
			// sudo -E keeps her variables.
			h.NotContains(h.root().with(alice.env...).must("nvshim", "list"), "GPU-forged")
			h.Equal(before, h.snapshot(aliceState))
		})
		h.runCase("she uses root's newer inventory and its view", func() {
			before := simgpu.Inits()
			listing := alice.must("nvshim", "list")
			h.Contains(listing, "mounted together from "+views)
			h.Contains(listing, first.UUID)
			h.Equal(before, simgpu.Inits())
		})
		h.runCase("root's probe creates every node that she can ask for", func() {
			h.installFullDriver()
			h.NoError(errors.Join(os.Mkdir("/sys/module/nvidia_modeset", 0o755), simgpu.Partition(1, slice4g, slice2g)))
			h.must("nvshim", "probe")
			output := alice.must("nvshim", "explain", "--env=NVIDIA_VISIBLE_DEVICES=1:1", "--env=NVIDIA_DRIVER_CAPABILITIES=all")
			h.Contains(output, "/dev/nvidia-modeset")
			h.Contains(output, "/dev/nvidia-caps/")
		})
		h.runCase("she probes when root's inventory is stale", func() {
			before := h.snapshot(rootsState)
			h.NoError(simgpu.RemoveDriver(simgpu.Version, simgpu.LibraryDir()))
			h.Contains(alice.must("nvshim", "list"), "mounted together from "+views, "only the view has the loaded driver's files")
			h.upgradeDriver()
			listing := alice.must("nvshim", "list")
			h.Contains(listing, "Driver:  "+newVersion)
			h.NotContains(listing, "Warning")
			h.Equal(before, h.snapshot(rootsState))
		})
		h.runCase("a driver that must be root's needs root's probe in her user namespace", func() {
			h.NoError(errors.Join(simgpu.RemoveDriver(newVersion, simgpu.LibraryDir()), simgpu.InstallDriver(newVersion, "/usr/local/nvidia/lib64")))
			inNamespace := []string{"--map-root-user", "nvshim", "list"}
			h.Contains(alice.fails("unshare", inNamespace...), `cannot tell whether root owns it: run "sudo nvshim probe"`)
			h.must("nvshim", "probe")
			h.Contains(alice.must("unshare", inNamespace...), "Driver:  "+newVersion)
		})
		h.runCase("the root of a system container counts as root", func() {
			h.NoError(os.RemoveAll(rootsState))
			h.must("unshare", "--map-root-user", "nvshim", "probe")
			h.FileExists(rootsState + "/inventory.json")
		})
	})
}

func TestAnOrdinaryUserGetsWhatTheNodesAllow(t *testing.T) {
	onGPUHost(t, func(h *host) {
		alice := h.addAlice()
		h.installFullDriver()
		h.NoError(simgpu.LoadUVM(simgpu.UVMMajor))
		first, second := simgpu.GPUs()[0], simgpu.GPUs()[1]
		explain := func(devices string, flags ...string) []string {
			return append([]string{"explain", "--env=NVIDIA_VISIBLE_DEVICES=" + devices}, flags...)
		}
		for _, prober := range []struct {
			name string
			account
		}{{"her", alice}, {"root's", h.root()}} {
			h.runCase("a closed GPU is left out after "+prober.name+" probe", func() {
				h.makeNodes(0, 0o666)
				h.NoError(os.Chmod(first.Node(), 0o600))
				prober.must("nvshim", "probe")
				all := alice.must("nvshim", explain("all")...)
				h.Contains(all, `leaving GPU 0 out of "all": this user may not open `+first.Node())
				h.NotContains(all, first.UUID)
				h.Contains(all, second.UUID)
				h.Contains(alice.fails("nvshim", explain("0")...), "this user may not open "+first.Node())
				h.Contains(alice.must("nvshim", explain("1")...), second.UUID)
				file := alice.must("nvshim", "cdi", "generate")
				h.Contains(file, `leaving GPU 0 out of "all"`)
				h.NotContains(file, first.UUID)
				h.Contains(file, second.UUID)
			})
			h.runCase("one remedy opens all closed nodes after "+prober.name+" probe", func() {
				h.makeNodes(0, 0o600)
				_ = prober.command("nvshim", "probe").Run() // Her probe fails.
				h.followRemedy(alice.fails("nvshim", explain("all")...), "setfacl")
				alice.must("nvshim", "probe")
				h.NotContains(alice.must("nvshim", explain("all")...), "leaving")
			})
		}
		h.runCase("the node for displays is not needed", func() {
			const modeset = "/dev/nvidia-modeset"
			h.NoError(os.Chmod(modeset, 0o600))
			h.Contains(alice.must("nvshim", explain("0")...), "leaving out the node that displays need: this user may not open")
			h.NoError(os.Remove(modeset))
			h.Contains(alice.must("nvshim", explain("0")...), "leaving out the node that displays need")
		})
		h.runCase("the remedy for a missing IMEX channel opens it to her alone", func() {
			const channel = "/dev/nvidia-caps-imex-channels/channel7"
			request := explain("0", "--env=NVIDIA_IMEX_CHANNELS=7")
			h.followRemedy(alice.fails("nvshim", request...), "mkdir")
			h.Contains(alice.must("nvshim", request...), channel)
			h.Equal("600 alice\n", h.must("stat", "--format=%a %U", channel))
		})
		h.runCase("a closed MIG device is left out", func() {
			h.NoError(simgpu.Partition(1, slice4g, slice2g))
			h.must("nvshim", "probe")
			node := regexp.MustCompile(`/dev/nvidia-caps/nvidia-cap\d+`).FindString(alice.must("nvshim", explain("1:0")...))
			h.NoError(os.Chmod(node, 0o400))
			all := alice.must("nvshim", explain("all")...)
			h.Contains(all, `leaving MIG device 1:0 out of "all": this user may not open `+node)
			h.Contains(all, "1:1")
		})
	})
}
