//go:build integration && release

package integration

import (
	"debug/buildinfo"
	"debug/elf"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/notices"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

var (
	releaseHelm  = flag.String("helm", "", "the helm that packaged the charts")
	releaseCrane = flag.String("crane", "", "the crane that pushes the images")
	qemuUser     = flag.String("qemu", "", "conda-forge's qemu-execve-aarch64")
	oldGlibc     = flag.String("old-glibc", "", "the sysroot that the programs under test were linked against")
)

// These follow from the settings with which `make test-release` builds the release.
const (
	releasedVersion  = "1.2.3~rc.1+git4.gabcdef0"
	releasedSemver   = "1.2.3-rc.1+git4.gabcdef0"
	releasedTag      = "1.2.3-rc.1_git4.gabcdef0"
	releasedRegistry = "127.0.0.1:5000"
	releasedImage    = releasedRegistry + "/acme/nvshim:" + releasedTag
	releasedPlugin   = releasedRegistry + "/acme/nvshim-device-plugin:" + releasedTag
)

func qemuFolder() string {
	return filepath.Dir(filepath.Dir(*qemuUser))
}

// withRelease runs test on a GPU host, in a copy of the release's folder.
func withRelease(t *testing.T, test func(h *host)) {
	t.Helper()
	shared := []string{filepath.Dir(*releaseHelm), filepath.Dir(*releaseCrane), qemuFolder(), *oldGlibc}
	onHost(t, hostConfig{sandbox: sandbox.Config{Shared: shared}}, func(h *host) {
		h.must("cp", "-r", programs.Product+"/test-release", "/tmp/release")
		h.Chdir("/tmp/release")
		test(h)
	})
}

// compileWith makes the test bed compile with the given gcc, against the old glibc.
func (h *host) compileWith(gcc string) {
	h.Helper()
	// The cache does not know which compiler built its programs.
	shell.CacheDir = ""
	h.write("/usr/local/sbin/gcc", fmt.Sprintf("#!/bin/sh\nexec /usr/bin/%s --sysroot=%s -B%[2]s/usr/lib64 -L%[2]s/usr/lib64 -L%[2]s/lib64 \"$@\"\n", gcc, *oldGlibc))
	h.Setenv("PATH", "/usr/local/sbin:"+os.Getenv("PATH"))
}

// unpackTarball returns the folder that has the files of an architecture's tarball.
func (h *host) unpackTarball(arch string) string {
	h.Helper()
	folder := h.TempDir()
	h.must("tar", "-xzf", "containerd-shim-nvidia-"+releasedSemver+"-linux-"+arch+".tar.gz", "-C", folder)
	return folder
}

func TestReleaseChecksumsCoverEveryFile(t *testing.T) {
	withRelease(t, func(h *host) {
		var want strings.Builder
		for _, name := range []string{
			"THIRD-PARTY-NOTICES.txt",
			"containerd-shim-nvidia-V-1.aarch64.rpm", "containerd-shim-nvidia-V-1.x86_64.rpm",
			"containerd-shim-nvidia-V-linux-amd64.tar.gz", "containerd-shim-nvidia-V-linux-arm64.tar.gz",
			"containerd-shim-nvidia_V_amd64.deb", "containerd-shim-nvidia_V_arm64.deb",
			"nvshim-V.cdx.json", "nvshim-V.oci.tar", "nvshim-V.tgz",
			"nvshim-device-plugin-V.oci.tar", "nvshim-device-plugin-V.tgz",
		} {
			want.WriteString(strings.Replace(name, "V", releasedSemver, 1) + "\n")
		}
		h.Equal(want.String(), h.must("env", "LC_ALL=C", "ls", "--almost-all", "--ignore=SHA256SUMS"))
		h.Equal(want.String(), strings.ReplaceAll(h.must("env", "LC_ALL=C", "sha256sum", "--check", "--strict", "SHA256SUMS"), ": OK", ""))
	})
}

func TestReleasePackagesAndImagesHoldTheSamePortablePrograms(t *testing.T) {
	withRelease(t, func(h *host) {
		h.must("ctr", "images", "import", "--all-platforms", "nvshim-"+releasedSemver+".oci.tar")
		for _, c := range []struct {
			arch, rpmArch string
			machine       elf.Machine
		}{{"amd64", "x86_64", elf.EM_X86_64}, {"arm64", "aarch64", elf.EM_AARCH64}} {
			tarball, fromDeb, fromImage := h.unpackTarball(c.arch), h.TempDir(), h.TempDir()
			deb := "containerd-shim-nvidia_" + releasedSemver + "_" + c.arch + ".deb"
			h.Equal(c.arch+" "+releasedVersion+" libc6 (>= 2.28)", h.must("dpkg-deb", "--show", "--showformat=${Architecture} ${Version} ${Depends}", deb))
			h.must("dpkg-deb", "--extract", deb, fromDeb)
			h.must("diff", "--recursive", "--no-dereference", tarball, fromDeb+"/usr")
			h.Contains(h.read(tarball+"/share/bash-completion/completions/nvshim"), "__start_nvshim")
			h.FileExists(tarball + "/share/doc/containerd-shim-nvidia/contrib/monitoring/alerts.yaml")

			rpm, fromRPM := "containerd-shim-nvidia-"+releasedSemver+"-1."+c.rpmArch+".rpm", h.TempDir()
			header := h.must("rpm", "--dbpath", h.TempDir(), "--query", "--queryformat=%{ARCH} %{VERSION} [%{REQUIRENEVRS}, ]", "--package", rpm)
			h.Contains(header, c.rpmArch+" "+releasedVersion+" glibc >= 2.28, ")
			h.must("sh", "-c", `rpm2archive - <"$0" | tar -xz -C "$1"`, rpm, fromRPM)
			h.must("diff", "--recursive", "--no-dereference", tarball, fromRPM+"/usr")

			h.must("ctr", "images", "mount", "--platform=linux/"+c.arch, releasedImage, fromImage)
			for _, program := range []string{"/bin/nvshim", "/bin/nvshim-dra", "/bin/containerd-shim-nvidia-v2"} {
				h.must("cmp", tarball+program, fromImage+"/usr"+program)
			}
			h.must("cmp", "THIRD-PARTY-NOTICES.txt", fromImage+notices.Path)
			for path := range strings.FieldsSeq(h.must("find", fromImage, "-type", "f", "-executable")) {
				h.checkELF(path, fromImage, c.machine)
			}
			if c.arch == "arm64" {
				// With -L, the program runs on the image's own loader and libraries.
				h.Contains(h.must(*qemuUser, "-L", fromImage, fromImage+"/usr/bin/nvshim", "--version"), releasedVersion)
			}
			h.must("ctr", "images", "unmount", "--rm", fromImage)
		}
	})
}

// checkELF checks a file's architecture, and that root has its loader and its libraries.
func (h *host) checkELF(path, root string, machine elf.Machine) {
	h.Helper()
	file, err := elf.Open(path)
	h.NoError(err)
	defer file.Close()
	h.Equal(machine, file.Machine, path)
	libraries, err := file.ImportedLibraries()
	h.NoError(err)
	for _, library := range libraries {
		found, _ := filepath.Glob(root + "/lib*/" + library)
		h.NotEmpty(found, "%s needs %s", path, library)
	}
	if loader := file.Section(".interp"); loader != nil {
		name, err := io.ReadAll(loader.Open())
		h.NoError(err)
		h.FileExists(root + strings.TrimRight(string(name), "\x00"))
	}
}

func TestReleaseSBOMAndNoticesNameEveryLinkedModule(t *testing.T) {
	withRelease(t, func(h *host) {
		var sbom struct {
			Components []struct {
				Name, Version string
				Licenses      []struct{ License struct{ ID string } }
			}
		}
		h.NoError(json.Unmarshal([]byte(h.read("nvshim-"+releasedSemver+".cdx.json")), &sbom))
		listed := map[string]string{}
		for _, c := range sbom.Components {
			listed[c.Name] = c.Version
			h.NotEmpty(c.Licenses[0].License.ID, "the licence of %s was not recognised", c.Name)
		}

		all := h.read("THIRD-PARTY-NOTICES.txt")
		linked := map[string]string{"glibc": "2.28-236.el8_9.13"}
		for _, arch := range []string{"amd64", "arm64"} {
			tarball := h.unpackTarball(arch)
			packaged := h.read(tarball + strings.TrimPrefix(notices.Path, "/usr"))
			for _, program := range []string{"nvshim", "nvshim-dra", "containerd-shim-nvidia-v2"} {
				info, err := buildinfo.ReadFile(tarball + "/bin/" + program)
				h.NoError(err)
				modules := map[string]string{"stdlib": strings.TrimPrefix(info.GoVersion, "go")}
				for _, module := range info.Deps {
					modules[module.Path] = module.Version
				}
				for name, version := range modules {
					linked[name] = version
					heading := "\n" + name + " " + version + "\n"
					h.True(strings.Contains(packaged, heading) && strings.Contains(all, heading), "the notices lack %s", name)
				}
			}
		}
		h.Equal(linked, listed)
		for _, text := range []string{"The Go Authors", "Apache License", "GNU LESSER GENERAL PUBLIC LICENSE", "U.S. Government End Users"} {
			h.True(strings.Contains(all, text), "the notices lack %q", text)
		}
	})
}

func TestReleaseImagesRunAndLoadTheDriver(t *testing.T) {
	withRelease(t, func(h *host) {
		// NVIDIA builds its libraries for an old glibc too.
		h.compileWith("gcc")
		h.NoError(simgpu.InstallDriver(simgpu.Version, simgpu.LibraryDir()))
		h.must("ctr", "images", "import", "nvshim-"+releasedSemver+".oci.tar")
		h.must("ctr", "images", "import", "nvshim-device-plugin-"+releasedSemver+".oci.tar")

		h.Contains(h.run(releasedImage, "entrypoint"), "Available Commands")
		for _, program := range []string{"nvshim", "containerd-shim-nvidia-v2"} {
			h.Contains(h.run(releasedImage, "version", program, "-v"), " "+releasedVersion+" ")
		}
		h.Contains(h.run(releasedImage, "dra", "nvshim", "dra", "--help"), "--sharing")
		h.Contains(h.run(gpus("all"), releasedPlugin, "list", "nvshim", "list"), simgpu.GPUs()[3].UUID)
	})
}

func TestReleaseIsPublishedWithChartsThatNameItsImages(t *testing.T) {
	publish, err := filepath.Abs("../contrib/packaging/publish.sh")
	if err != nil {
		t.Fatal(err)
	}
	withRelease(t, func(h *host) {
		registry := exec.Command(*releaseCrane, "registry", "serve", "--address", releasedRegistry)
		h.NoError(registry.Start())
		defer registry.Wait()
		defer registry.Process.Kill()
		h.eventually("the registry listens", func() bool {
			conn, err := net.Dial("tcp", releasedRegistry)
			return err == nil && conn.Close() == nil
		})
		h.Setenv("HOME", h.TempDir())
		const charts = releasedRegistry + "/acme/charts"
		command := []string{"CRANE=" + *releaseCrane, "HELM=" + *releaseHelm, publish, ".", charts, "--plain-http"}

		intact := h.read("THIRD-PARTY-NOTICES.txt")
		h.write("THIRD-PARTY-NOTICES.txt", "damaged")
		_, err := shell.Run("env", command...)
		h.ErrorContains(err, "THIRD-PARTY-NOTICES.txt: FAILED")
		h.Empty(h.must(*releaseCrane, "catalog", releasedRegistry))
		h.write("THIRD-PARTY-NOTICES.txt", intact)
		h.must("env", command...)

		for _, c := range []struct {
			chart, image string
			entrypoint   []string
		}{
			{"nvshim", releasedImage, []string{"nvshim"}},
			{"nvshim-device-plugin", releasedPlugin, []string{"nvshim", "device-plugin"}},
		} {
			rendered := h.must(*releaseHelm, "template", "a", "oci://"+charts+"/"+c.chart, "--version", releasedSemver, "--plain-http")
			images := regexp.MustCompile(`(?m)^[ -]+image: "?([^"\n]*)`).FindAllStringSubmatch(rendered, -1)
			h.NotEmpty(images, c.chart)
			for _, image := range images {
				h.Equal(c.image, image[1])
			}
			h.NotRegexp(`(?m)^ +(helm.sh/chart|app.kubernetes.io/version): .*[+~]`, rendered, "a label cannot have this value")

			var index oci.Index
			h.NoError(json.Unmarshal([]byte(h.must(*releaseCrane, "manifest", c.image)), &index))
			h.Equal(releasedSemver, index.Annotations[oci.AnnotationVersion])
			h.Equal("https://example.com/acme/nvshim", index.Annotations[oci.AnnotationSource])
			for _, arch := range []string{"amd64", "arm64"} {
				var config oci.Image
				h.NoError(json.Unmarshal([]byte(h.must(*releaseCrane, "config", "--platform=linux/"+arch, c.image)), &config))
				h.Equal(arch, config.Architecture)
				h.Equal(c.entrypoint, config.Config.Entrypoint)
			}
			h.must(*releaseCrane, "validate", "--remote", c.image)
			h.must("ctr", "images", "pull", "--plain-http", c.image)
			h.Contains(h.run(c.image, "pulled", "nvshim", "--version"), releasedVersion)
		}
	})
}
