//go:build integration && engines

package integration

import (
	"os"
	"strings"
	"testing"

	"nvshim/integration/internal/node"
)

// These are members of daemon.json.
const (
	noCDI        = `"features": {"cdi": false}`
	nvidiasEntry = `"runtimes": {"nvidia": {"path": "nvidia-container-runtime", "args": []}}`
)

func TestEngineDockersConfigIsEditedOnlyWhereThatIsSafe(t *testing.T) {
	onDockerHost(t, *moby, func(h *host) {
		for _, c := range []struct{ name, config, complaint string }{
			{"a file that is not JSON", "{\n\"debug\": true,\n}", "line 3 is not valid JSON"},
			{"a key that dockerd does not know", `{"debgu": true}`, "don't match any configuration option: debgu"},
			{"NVIDIA's runtime", "{" + nvidiasEntry + "}", "pass --replace"},
			{"another default runtime", `{"default-runtime": "crun", "runtimes": {"crun": {"path": "crun"}}, ` + noCDI + "}", "makes crun the default: pass --default"},
		} {
			h.runCase(c.name+" is refused", func() {
				h.write(daemonJSON, c.config)
				h.Contains(h.nvshimFails(1, "install", "--docker"), c.complaint)
				h.Equal(c.config, h.read(daemonJSON))
				h.NoFileExists(installState)
			})
		}
		h.runCase("NVIDIA's default and a missing program are mended, with a note", func() {
			h.write(daemonJSON, `{"default-runtime": "gpu", "runtimes": {"gpu": {"path": "nvidia-container-runtime.cdi"}}}`)
			h.Regexp("warn Docker: the runtime gpu .* is NVIDIA's", h.diagnose())
			h.Contains(h.must("nvshim", "install", "--docker", "--dry-run"), "The default runtime gpu is NVIDIA's")
			h.write(daemonJSON, `{"default-runtime": "nvidia", "runtimes": {"nvidia": {"path": "/gone/nvshim-runc", "runtimeArgs": ["--debug"]}}}`)
			h.Regexp("fail Docker: .*/gone/nvshim-runc, which is missing => run nvshim install --docker", h.diagnose())
			h.Contains(h.must("nvshim", "install", "--docker"), "every container gets the GPUs that its variables name")
			h.NotContains(h.diagnose(), "Docker")
			h.Contains(h.read(daemonJSON), `"runtimeArgs": ["--debug"]`)
			h.must("nvshim", "uninstall")
		})
		h.runCase("the loss of a sandboxing default is noted", func() {
			h.write(daemonJSON, `{"default-runtime": "runsc", "runtimes": {"runsc": {"path": "runsc"}}}`)
			h.Contains(h.must("nvshim", "install", "--docker", "--default", "--dry-run"), "no longer run under runsc, and lose any isolation")
			h.NotContains(h.must("nvshim", "install", "--docker", "--dry-run"), "isolation")
		})
		h.runCase("a flag that the file would contradict is refused", func() {
			h.write(daemonJSON, operatorsDaemonJSON)
			defer h.startDockerd("--default-runtime=runc", "--feature=cdi=false", "--feature=containerd-snapshotter=false")()
			h.Contains(h.nvshimFails(1, "install", "--docker"), "running with --default-runtime=runc")
		})
	})
}

func TestEngineDockersSetUpIsUndone(t *testing.T) {
	onDockerHost(t, *moby, func(h *host) {
		programsBefore := h.must("ls", "/usr/local/bin")
		edit := func(old, replacement string) {
			h.Contains(h.read(daemonJSON), old)
			h.write(daemonJSON, strings.Replace(h.read(daemonJSON), old, replacement, 1))
		}
		h.runCase("a later edit survives the uninstall", func() {
			original := "{" + nvidiasEntry + ", " + noCDI + "}"
			h.write(daemonJSON, original)
			h.Regexp("warn Docker: the runtime nvidia .* is NVIDIA's", h.diagnose())
			h.must("nvshim", "install", "--docker", "--replace")
			h.write(daemonJSON, strings.Replace(h.read(daemonJSON), "{", `{"debug": true, `, 1))
			h.must("nvshim", "uninstall")
			h.Equal(strings.Replace(original, "{", `{"debug": true, `, 1), h.read(daemonJSON))
		})
		h.runCase("each engine is undone alone", func() {
			h.NoError(os.Remove(daemonJSON))
			h.must("nvshim", "install", "--old-names")
			h.NoFileExists(daemonJSON)
			h.must("nvshim", "install", "--docker", "--default")
			h.Contains(h.read(daemonJSON), `"default-runtime": "nvidia"`)
			h.must("nvshim", "uninstall", "--docker")
			h.NoFileExists(daemonJSON)
			h.FileExists("/usr/local/bin/nvidia-container-runtime-hook")
			h.Contains(h.read(mainConfig), ownType)
			h.must("nvshim", "install", "--docker")
			h.Contains(h.must("nvshim", "uninstall"), "run: systemctl restart containerd docker\n")
		})
		h.runCase("an entry that has gained arguments is restored, with a note", func() {
			original := `{"default-runtime": "nvidia", ` + nvidiasEntry + "}"
			h.write(daemonJSON, original)
			h.must("nvshim", "install", "--docker", "--replace")
			edit(`nvshim-runc"`, `nvshim-runc", "runtimeArgs": ["--debug"]`)
			h.Contains(h.must("nvshim", "uninstall"), `"runtimeArgs":["--debug"]`)
			h.Equal(original, h.read(daemonJSON))
		})
		h.runCase("a default that names the removed runtime goes with it", func() {
			h.write(daemonJSON, `{"debug": true}`)
			h.must("nvshim", "install", "--docker")
			edit(`"debug": true`, `"debug": true, "default-runtime": "nvidia"`)
			h.Contains(h.must("nvshim", "uninstall"), "default-runtime would name the missing nvidia")
			h.Equal(`{"debug": true}`, h.read(daemonJSON))
		})
		h.runCase("a runtime that the operator has deleted returns neither itself nor as the default", func() {
			const old = `"old": {"path": "/opt/old"},`
			h.write(daemonJSON, `{"debug": true,"default-runtime": "old","runtimes": {"old": {"path": "/opt/old"}}}`)
			h.must("nvshim", "install", "--docker", "--default")
			edit(old, "")
			h.Contains(h.must("nvshim", "uninstall"), "default-runtime would name the missing old")
			h.Equal(`{"debug": true,"runtimes": {}}`, h.read(daemonJSON))
		})
		h.runCase("each runtime that stays and runs our program is named", func() {
			h.write(daemonJSON, `{"runtimes": {"debug": {"path": "nvshim-runc"}}}`)
			h.must("nvshim", "install", "--docker")
			h.Contains(h.must("nvshim", "uninstall"), "The runtime debug stays")
			h.Contains(h.must("nvshim", "uninstall"), "The runtime debug stays")
			edit("}}}", "}}")
			h.Contains(h.must("nvshim", "uninstall"), "is not valid JSON")
		})
		h.runCase("a broken daemon.json does not keep containerd's handler", func() {
			h.write(daemonJSON, operatorsDaemonJSON)
			h.must("nvshim", "install")
			h.must("nvshim", "install", "--docker")
			edit(`"none"`, `"none",,`)
			h.Contains(h.nvshimFails(1, "uninstall"), "is not valid JSON")
			h.NotContains(h.read(mainConfig), ownType)
			h.FileExists(cdiFile, "the running dockerd still needs it")
			edit(`"none",,`, `"none"`)
			h.must("nvshim", "uninstall")
			h.Equal(operatorsDaemonJSON, h.read(daemonJSON))
			h.NoFileExists(cdiFile)
		})
		for _, c := range []struct{ name, entry string }{
			{"as install would write it", `{"path": "` + node.Wrapper + `"}`},
			{"with arguments", `{"path": "` + node.Wrapper + `", "runtimeArgs": ["--debug"]}`},
		} {
			h.runCase("the operator's own entry stays, "+c.name, func() {
				original := `{"default-runtime": "nvidia", "runtimes": {"nvidia": ` + c.entry + "}}"
				h.write(daemonJSON, original)
				h.Contains(h.must("nvshim", "uninstall", "--docker"), "The runtime nvidia stays")
				h.must("nvshim", "install", "--old-names")
				h.must("nvshim", "uninstall", "--docker")
				h.must("nvshim", "uninstall")
				h.Equal(original, h.read(daemonJSON))
			})
		}
		for _, c := range []struct{ name, original, note string }{
			{"without CDI", "{" + noCDI + "}", "Edited " + daemonJSON},
			{"with CDI", `{"debug": true}`, cdiFile + " stays"},
		} {
			for _, later := range []string{"--version", "install --docker"} {
				h.runCase("the keys are recognized "+c.name+", after the loss of install.json and nvshim "+later, func() {
					h.write(daemonJSON, c.original)
					h.must("nvshim", "install", "--docker")
					h.NoError(os.Remove(installState))
					h.must("nvshim", strings.Fields(later)...)
					h.Contains(h.must("nvshim", "uninstall"), c.note)
					h.Equal(c.original, h.read(daemonJSON))
					h.Equal(programsBefore, h.must("ls", "/usr/local/bin"))
				})
			}
		}
		h.runCase("a CDI file that was there before stays, but not the unit that install enabled", func() {
			h.NoError(os.MkdirAll("/run/systemd/system", 0o755))
			h.write("/usr/local/bin/systemctl", "#!/bin/sh\necho \"$*\" >>/tmp/systemctl\n")
			h.generateCDI(cdiFile)
			h.must("nvshim", "install", "--docker")
			h.must("nvshim", "uninstall", "--docker")
			h.FileExists(cdiFile)
			h.Equal("enable --now nvshim-cdi.service\ndisable --now nvshim-cdi.service\n", h.read("/tmp/systemctl"))
		})
		h.runCase("a unit that was enabled before stays enabled", func() {
			h.write("/tmp/systemctl", "")
			h.write("/etc/systemd/system/multi-user.target.wants/nvshim-cdi.service", "")
			h.must("nvshim", "install", "--docker")
			h.must("nvshim", "uninstall")
			h.NotContains(h.read("/tmp/systemctl"), "disable")
		})
	})
}
