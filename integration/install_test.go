//go:build integration

package integration

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const (
	mainConfig   = "/etc/containerd/config.toml"
	installState = "/var/lib/containerd-shim-nvidia/install.json"

	// version2Config and version3Config lack a final newline on purpose.
	version2Config = `# Managed by hand.
version = 2

[plugins."io.containerd.grpc.v1.cri".containerd]
  snapshotter = "native"   # for the old kernel
  default_runtime_name = "runc"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  pod_annotations = [
    "a/*", # ours
  ]
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
    SystemdCgroup = true

[plugins."io.containerd.grpc.v1.cri".cni]
  conf_dir = "/opt/custom-cni"`
	version3Config = `version = 3
# The network.
[plugins.'io.containerd.cri.v1.runtime'.cni]
conf_dir = '/opt/custom-cni'`
	nvidiasHandler = `
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
  runtime_type = "io.containerd.runc.v2"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]
    BinaryName = "/usr/bin/nvidia-container-runtime"
`
)

// nvshim returns what the command prints, and its exit status.
func nvshim(args ...string) (string, int) {
	cmd := exec.Command("nvshim", args...)
	output, _ := cmd.CombinedOutput()
	return string(output), cmd.ProcessState.ExitCode()
}

func (h *host) nvshimFails(status int, args ...string) string {
	h.Helper()
	output, actual := nvshim(args...)
	h.Equal(status, actual, output)
	return output
}

// snapshot lists the files under the folder, each with its mode, owner and content.
func (h *host) snapshot(folder string) string {
	h.Helper()
	return h.must("sh", "-c", `for file in $(find $0 ! -type d | sort); do stat -c '%N %a %u' $file; cat $file; done`, folder)
}

func (h *host) dump(config string) string {
	h.Helper()
	output, err := exec.Command("containerd", "--config", config, "config", "dump").Output()
	h.NoError(err)
	return strings.ReplaceAll(string(output), "'", `"`)
}

// dumpWithCRI dumps a copy of the main config with CRI enabled, because containerd 1.x
// can dump neither a missing file nor a disabled plugin.
func (h *host) dumpWithCRI() string {
	h.Helper()
	const copied = "/etc/containerd/copy"
	config, _ := os.ReadFile(mainConfig)
	h.write(copied, strings.Replace(cmp.Or(string(config), "version = 2"), `["cri"]`, "[]", 1))
	defer os.Remove(copied)
	return h.dump(copied)
}

// settingsBesidesOurs returns each line of a dump that sets something outside our handler,
// with the header of its table in front.
func settingsBesidesOurs(dump string) (settings []string) {
	var table string
	unset := regexp.MustCompile(`^$|^imports|^default_runtime_name| = (""|0|false|\[\])$`)
	for line := range strings.Lines(dump) {
		line = strings.TrimSpace(line)
		if strings.HasPrefix(line, "[") {
			table = line
		} else if !unset.MatchString(line) && !strings.Contains(table, "runtimes.nvidia") && !strings.HasPrefix(table, "[plugins.cri") {
			settings = append(settings, table+line)
		}
	}
	return settings
}

func TestInstallAddsOnlyTheHandlerAndUninstallRestoresTheBytes(t *testing.T) {
	onPlainHost(t, func(h *host) {
		const imports = "imports = [\"conf.d/*.toml\"]\n"
		const cniDropIn = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\nconf_dir = \"/opt/custom-cni\"\n"
		type files = map[string]string
		type configCase struct {
			name  string
			files files
		}
		cases := []configCase{
			{"no config", files{}},
			{"version 2", files{"config.toml": version2Config}},
			{"CRLF", files{"config.toml": strings.ReplaceAll(version2Config, "\n", "\r\n")}},
			{"Docker's config", files{"config.toml": "disabled_plugins = [\"cri\"]\n"}},
			{"the default config", files{"config.toml": h.must("containerd", "config", "default")}},
			{"unused imports", files{"config.toml": imports + version2Config}},
			{"no runc handler", files{"config.toml": cniDropIn}},
			{"CRI in an import", files{"config.toml": imports + "version = 2\n", "conf.d/10-cni.toml": cniDropIn}},
		}
		if h.containerdAtLeast(2, 0) {
			cases = append(cases,
				configCase{"version 3", files{"config.toml": version3Config}},
				configCase{"drop-ins", files{"config.toml": imports + "version = 3\n", "conf.d/10-cni.toml": version3Config}})
		}
		for _, c := range cases {
			for _, flags := range [][]string{{"install"}, {"install", "--default"}} {
				h.runCase(strings.Join(flags, " ")+" with "+c.name, func() {
					h.NoError(errors.Join(os.RemoveAll("/etc/containerd"), os.Mkdir("/etc/containerd", 0o755)))
					for file, content := range c.files {
						h.NoError(shell.WriteFile("/etc/containerd/"+file, content, 0o640))
					}
					original, dumpBefore := h.snapshot("/etc/containerd"), h.dumpWithCRI()
					h.Contains(h.must("nvshim", append(flags, "--dry-run")...), `+  runtime_type = "io.containerd.nvidia.v2"`)
					h.Equal(original, h.snapshot("/etc/containerd"))
					h.NoFileExists(installState)

					h.Contains(h.must("nvshim", flags...), "run: systemctl restart containerd")
					dump := h.dumpWithCRI()
					h.Contains(dump, `runtime_type = "io.containerd.nvidia.v2"`)
					h.Contains(dump, `runtime_type = "io.containerd.runc.v2"`)
					h.Equal(settingsBesidesOurs(dumpBefore), settingsBesidesOurs(dump))
					h.Equal(len(flags) > 1, strings.Contains(dump, `default_runtime_name = "nvidia"`))
					if strings.Contains(c.files["config.toml"], imports) && h.containerdAtLeast(2, 0) {
						h.Equal(c.files["config.toml"], h.read(mainConfig), "a drop-in leaves the main file alone")
					}

					installed := h.snapshot("/etc/containerd")
					h.Contains(h.must("nvshim", flags...)+h.must("nvshim", "install"), "Nothing to change.\n")
					h.Equal(installed, h.snapshot("/etc/containerd"))
					h.must("nvshim", "uninstall")
					h.Equal(original, h.snapshot("/etc/containerd"))
				})
			}
		}
	})
}

func TestPodsRunOnTheInstalledHandler(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.write(mainConfig, criBase)
		h.must("nvshim", "install", "--default")
		log, err := h.restartWithCRI(h.read(mainConfig)).runPod("", "1", "nvidia-smi")
		h.NoError(err)
		h.Contains(log, simgpu.GPUs()[1].UUID)
	})
}

func TestInstallReplacesAnotherHandlerOnlyWhenTold(t *testing.T) {
	onPlainHost(t, func(h *host) {
		original := strings.Replace(version2Config, `name = "runc"`, `name = "nvidia"`, 1) + nvidiasHandler
		h.write("/etc/managed.toml", original)
		h.NoError(shell.Link(mainConfig, "/etc/managed.toml"))
		h.Contains(h.nvshimFails(1, "install"), "/usr/bin/nvidia-container-runtime): pass --replace")
		h.Equal(original, h.read(mainConfig))

		h.must("nvshim", "install", "--replace")
		h.NotContains(h.dump(mainConfig), "nvidia-container-runtime")
		h.Contains(h.dump(mainConfig), `default_runtime_name = "nvidia"`)
		h.Contains(h.read("/etc/managed.toml"), node.Shim, "the link is written through")

		// The file is edited and install.json is lost, so uninstall has only the marks to go by.
		const later = "\n[debug]\nlevel = \"debug\"\n"
		h.write("/etc/managed.toml", "# New.\n"+h.read(mainConfig)+later)
		h.NoError(os.Remove(installState))
		h.must("nvshim", "uninstall")
		h.Equal("# New.\n"+original+later, h.read(mainConfig))

		h.write(mainConfig, "version = 2\nimports = [\"/etc/containerd/conf.d/*.toml\"]\n")
		h.write("/etc/containerd/conf.d/99-nvidia.toml", version2Config+nvidiasHandler)
		before := h.snapshot("/etc/containerd")
		h.must("nvshim", "install", "--replace")
		h.Contains(h.dump(mainConfig), "io.containerd.nvidia.v2")
		h.NotContains(h.dump(mainConfig), "nvidia-container-runtime")
		h.must("nvshim", "uninstall")
		h.Equal(before, h.snapshot("/etc/containerd"))
	})
}

func TestInstallAndUninstallChangeNothingWhereTheyWouldDoHarm(t *testing.T) {
	onPlainHost(t, func(h *host) {
		refuses := func(complaint string, args ...string) {
			before := h.snapshot("/etc/containerd")
			h.Contains(h.nvshimFails(1, args...), complaint)
			h.Equal(before, h.snapshot("/etc/containerd"))
		}
		h.write(mainConfig, "version = 2\n[plugins\n")
		refuses("line 2 is not valid TOML", "install")
		h.write(mainConfig, "version = 2\noom_score = \"high\"\n")
		refuses("repair that first", "install")
		h.write(mainConfig, "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".containerd]\nruntimes = {runc = {runtime_type = \"io.containerd.runc.v2\"}}\n")
		refuses(ownType+"\nnvshim: found no safe way", "install")
		h.NotContains(h.nvshimFails(1, "install"), "not valid TOML")
		refuses("does not exist: correct --config", "install", "--config=/etc/containerd/confg.toml")
		refuses("cannot run --containerd", "install", "--containerd=/absent")

		h.write(mainConfig, version2Config)
		h.must("nvshim", "install")
		h.Contains(h.read(mainConfig), `pod_annotations = ["a/*"]`, "the default handler's settings are copied")
		h.write(mainConfig, strings.Replace(h.read(mainConfig), `name = "runc"`, `name = "nvidia"`, 1))
		refuses("the default runtime would be the missing nvidia", "uninstall")
		h.write(mainConfig, regexp.MustCompile(`(?m)^#.*`).ReplaceAllString(h.read(mainConfig), ""))
		h.Contains(h.must("nvshim", "uninstall"), "install.json holds the file as it was before")
		h.Contains(h.read(installState), "Managed by hand")

		other := h.TempDir() + "/other.toml"
		h.write(other, strings.Replace(version2Config, "SystemdCgroup = true", `BinaryName = "/opt/crun"`, 1))
		h.Contains(h.nvshimFails(1, "install", "--restart", "--config", other), "systemd is not running")
		h.Contains(h.read(other), `options.BinaryName = "/opt/crun"`)
		h.Chdir("/usr/local")
		h.must("nvshim", "uninstall", "--config", other, "--containerd", "bin/containerd")
		h.NotContains(h.read(other), "nvidia")
		h.FileExists(installState)
		h.Contains(h.nvshimFails(2, "install", "--frobnicate"), "unknown flag")
	})
}

func TestInstallAddsTheCDIFileAndTheOldNamesAndRestartsOnlyWhenAsked(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(os.MkdirAll("/run/systemd/system", 0o755))
		h.write("/usr/local/bin/systemctl", "#!/bin/sh\necho \"$*\" >>/tmp/systemctl\n")
		h.write("/usr/bin/nvidia-container-cli", "NVIDIA's")
		h.write("/etc/cdi/nvidia.yaml", nvidiasCDIFile)
		h.Contains(h.nvshimFails(1, "install", "--cdi"), "/etc/cdi/nvidia.yaml describes nvidia.com/gpu already")
		h.NoError(os.Remove("/etc/cdi/nvidia.yaml"))
		before, containerds := h.must("ls", "/usr/local/bin"), h.snapshot("/etc/containerd")
		h.Contains(h.must("nvshim", "install", "--cdi", "--restart"), "Created "+cdiFile+"\n--cdi leaves containerd's config alone.")
		h.Equal(containerds, h.snapshot("/etc/containerd"))
		h.NoError(errors.Join(os.Remove(cdiFile), os.Remove("/tmp/systemctl")))

		var result struct {
			Changes            []struct{ Path, Action string }
			Notes              []string
			Applied, Restarted bool
		}
		h.NoError(json.Unmarshal([]byte(h.must("nvshim", "install", "--cdi", "--old-names", "--json")), &result))
		h.Len(result.Changes, 4)
		h.True(result.Applied && !result.Restarted)
		h.Contains(result.Notes, "/usr/bin/nvidia-container-cli exists, and was left alone.")
		h.NoError(os.Chtimes(mainConfig, time.Time{}, time.Now().Add(time.Minute)))
		h.Contains(h.read(cdiFile), simgpu.GPUs()[0].UUID)
		h.Contains(h.must("nvidia-container-runtime", "--version"), "runc version")
		h.Contains(h.must("nvshim", "install", "--cdi", "--old-names", "--restart"), "was left alone.\nRan: systemctl restart")

		h.must("nvshim", "uninstall", "--restart")
		h.Equal(before, h.must("ls", "/usr/local/bin"))
		h.NoFileExists(cdiFile)
		h.Equal(strings.Repeat("enable --now nvshim-cdi.service\n", 2)+"restart containerd\ndisable --now nvshim-cdi.service\nrestart containerd\n", h.read("/tmp/systemctl"))
	})
}
