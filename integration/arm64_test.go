//go:build integration && release

package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	// emulate runs a program as a binfmt handler would. It takes the arguments that qemu passes on
	// an execve: -0, the program's name for itself, its path and its arguments.
	emulate = "/usr/local/libexec/emulate"
	// arm64Programs holds the programs of the arm64 packages.
	arm64Programs  = "/opt/arm64"
	arm64Libraries = "/usr/lib/aarch64-linux-gnu"
	// debiansArm64Glibc comes with the cross compiler.
	debiansArm64Glibc = "/usr/aarch64-linux-gnu/lib"
)

// onArm64Host runs test on a simulated GPU host whose shim, nvshim, driver, gcc and ldconfig are
// arm64's. containerd, runc and the kernel stay the machine's own.
func onArm64Host(t *testing.T, test func(h *host)) {
	t.Helper()
	config := hostConfig{noDriver: true, sandbox: sandbox.Config{Shared: []string{qemuFolder(), *oldGlibc}}}
	onHost(t, config, func(h *host) {
		// The byte at offset 18 of an ELF file is 183 for arm64.
		h.write(emulate, fmt.Sprintf(`#!/bin/bash
if [ "$(/usr/bin/od -An -j18 -N1 -tu1 "$3")" = " 183" ]; then
	exec %s -execve %s "$@"
fi
exec -a "$2" "${@:3}"
`, *qemuUser, emulate))
		h.must("cp", "-r", programs.Product+"/portable/arm64", arm64Programs)
		h.emulateAs(node.Shim, arm64Programs+"/containerd-shim-nvidia-v2")
		h.emulateAs(node.Nvshim, arm64Programs+"/nvshim")
		// runc cannot execute the hook at the path that the shim has put in the spec.
		h.write(node.Runc, fmt.Sprintf(`#!/bin/sh
previous=
for argument; do
	[ "$previous" != --bundle ] || sed -i 's|"path":"%s/|"path":"/usr/local/bin/|g' "$argument/config.json"
	previous=$argument
done
exec %s "$@"
`, arm64Programs, wrappedRunc))

		h.copyArm64Glibc(debiansArm64Glibc, "/", arm64Libraries)
		h.compileWith("aarch64-linux-gnu-gcc")
		h.NoError(errors.Join(simgpu.InstallDriver(simgpu.Version, arm64Libraries), simgpu.LoadModule(simgpu.Version)))
		h.NoError(os.RemoveAll("/sbin/ldconfig.real"))
		h.emulateAs("/sbin/ldconfig", *oldGlibc+"/sbin/ldconfig")
		test(h)
	})
}

// emulateAs puts a script at path that runs an arm64 program.
func (h *host) emulateAs(path, program string) {
	h.Helper()
	h.write(path, fmt.Sprintf("#!/bin/sh\nexec %s -0 \"$0\" %s \"$@\"\n", emulate, program))
}

// copyArm64Glibc copies glibc's libraries from source to a folder under root, and adds the loader.
func (h *host) copyArm64Glibc(source, root, folder string) {
	h.Helper()
	for _, name := range []string{"libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "libresolv.so.2", "librt.so.1"} {
		h.NoError(shell.Copy(filepath.Join(root, folder, name), filepath.Join(source, name)))
	}
	h.NoError(shell.Copy(filepath.Join(root, "lib/ld-linux-aarch64.so.1"), source+"/ld-linux-aarch64.so.1"))
}

// runEmulated runs an arm64 command in a container. The volumes hold qemu and what it needs.
func (h *host) runEmulated(image, devices string, command ...string) (string, error) {
	return ctrRun(append([]string{
		gpus(devices),
		// qemu's -execve corrupts the arguments of a program that is not called by its whole path.
		"--runtime-config-path=" + h.optionsFile(fmt.Sprintf("BinaryName = %q", node.Runc)),
		"--mount=type=bind,options=rbind:ro,dst=/emulator/qemu,src=" + qemuFolder(),
		"--mount=type=bind,options=rbind:ro,dst=/emulator/glibc,src=" + simgpu.LibraryDir(),
		image, "arm64",
		"/emulator/glibc/ld-linux-x86-64.so.2", "--library-path", "/emulator/qemu/lib:/emulator/glibc",
		"/emulator/qemu/bin/" + filepath.Base(*qemuUser),
	}, command...)...)
}

func TestArm64ContainersFindTheDriverThroughTheCacheThatTheHookWrote(t *testing.T) {
	onArm64Host(t, func(h *host) {
		h.Contains(h.must("nvshim", "list"), simgpu.GPUs()[3].UUID)
		for _, c := range []struct {
			name, glibc, folder, cacheFormat string
		}{
			{"Debian's glibc and layout", debiansArm64Glibc, arm64Libraries, "new"},
			{"RHEL 8's glibc and layout", *oldGlibc + "/lib64", "/lib64", "compat"},
		} {
			root := h.TempDir() + "/root"
			h.copyArm64Glibc(c.glibc, root, c.folder)
			h.NoError(shell.Compile(root+"/check", h.read("internal/image/csrc/check.c"), "-ldl"))
			// Only the cache leads to these. Where their names sort depends on the sign of C's char, which
			// differs between amd64 and arm64. There are enough for any bisection of the cache to meet one.
			h.NoError(shell.Compile(root+"/opt/lib/libé.so", "int own;", "-shared", "-fPIC"))
			for i := range 20 {
				h.NoError(os.Link(root+"/opt/lib/libé.so", fmt.Sprintf("%s/opt/lib/libé%d.so", root, i)))
			}
			h.write(root+"/etc/ld.so.conf", "/opt/lib\n")
			h.must("/sbin/ldconfig", "-r", root, "-c", c.cacheFormat)
			image := h.importRoot(root)

			load := []string{"/check", "load", "libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libé.so"}
			output, err := h.runEmulated(image, "void", load...)
			h.Error(err, c.name)
			h.Contains(output, "libcuda.so.1: cannot open shared object file", c.name)

			// The hook's links in the system's folder would give other paths than these.
			output, err = h.runEmulated(image, "1", load...)
			h.NoError(err, c.name)
			h.Equal(driverLoaded+"libé.so => /opt/lib/libé.so\n", output, c.name)

			output, err = h.runEmulated(image, "1", "/usr/bin/nvidia-smi")
			h.NoError(err, c.name)
			h.Contains(output, simgpu.GPUs()[1].UUID, c.name)
			h.NotContains(output, simgpu.GPUs()[0].UUID, c.name)
		}
	})
}

func TestArm64UnitTestsOfTheLinkerAndTheHookPass(t *testing.T) {
	onArm64Host(t, func(h *host) {
		suites, err := filepath.Glob(arm64Programs + "/tests/*.test")
		h.NoError(err)
		h.NotEmpty(suites)
		for _, suite := range suites {
			// They need no -execve, since they run only gcc and ldconfig, which are scripts here.
			output := h.must(*qemuUser, suite, "-test.v")
			h.NotContains(output, "--- SKIP")
			h.Contains(output, "--- PASS")
			h.Logf("%s: %d tests passed", filepath.Base(suite), strings.Count(output, "--- PASS"))
		}
	})
}
