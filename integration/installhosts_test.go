//go:build integration

package integration

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"text/template"

	"github.com/pelletier/go-toml/v2"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
)

// These tests imitate the hosts that generate containerd's config. In each, the test bed's own
// containerd has CRI disabled, and so stands for one that serves Docker on the same host.

// startAsMicroK8s runs containerd from the given path, and returns once it has read its config. As in
// MicroK8s, one process does some slow work, writes the config, and then becomes containerd.
func (h *host) startAsMicroK8s(path, config, content string) (stop func()) {
	h.Helper()
	h.NoError(shell.Link(path, filepath.Join(programs.Containerd, "containerd")))
	dir := h.TempDir()
	daemon := exec.Command("sh", "-c", `sleep 0.3 && cat >"$0" && exec "$@"`, config,
		path, "--config", config, "--root", dir+"/root", "--state", dir+"/state", "--address", "/run/second.sock")
	var log buffer
	daemon.Stdin, daemon.Stderr = strings.NewReader(content), &log
	h.NoError(daemon.Start())
	h.eventuallyPrints(&log, "starting containerd")
	return func() {
		h.NoError(daemon.Process.Kill())
		_ = daemon.Wait()
	}
}

func TestInstallEditsTheTemplateOfK3s(t *testing.T) {
	onPlainHost(t, func(h *host) {
		const dir = "/var/lib/rancher/k3s/agent/etc/containerd"
		type runtime struct{ RuntimeType, BinaryName string }
		generated, name := version2Config+"\n", "/config.toml.tmpl"
		if h.containerdAtLeast(2, 0) {
			generated, name = version3Config+"\n", "/config-v3.toml.tmpl"
		}
		// render fills in the template, as k3s does at each start.
		render := func(found map[string]runtime) string {
			var output strings.Builder
			parsed, err := template.New("").Parse(`{{ define "base" }}` + generated + "{{ end }}" + h.read(dir+name))
			h.NoError(err)
			h.NoError(parsed.Execute(&output, struct{ ExtraRuntimes map[string]runtime }{found}))
			return output.String()
		}
		h.write(dir+"/config.toml", generated)
		h.NoError(shell.Link("/var/lib/rancher/k3s/data/current/bin/containerd", "/usr/local/bin/containerd"))
		// k3s's containerd shows no arguments.
		h.NoError(shell.Copy("/var/lib/rancher/k3s/data/current/bin/k3s", "/bin/cat"))
		running := &exec.Cmd{Path: "/var/lib/rancher/k3s/data/current/bin/k3s", Args: []string{"containerd "}}
		stdin, err := running.StdinPipe()
		h.NoError(errors.Join(err, running.Start()))
		defer func() { h.NoError(errors.Join(stdin.Close(), running.Wait())) }()

		for _, existing := range []string{"", "{{ template \"base\" . }}\n[debug]\nlevel = {{ printf \"%q\" \"info\" }}\n"} {
			if existing != "" {
				h.write(dir+name, existing)
			}
			original := h.snapshot(dir)
			h.Contains(h.must("nvshim", "install", "--old-names"), "systemctl restart k3s")
			h.NoFileExists("/usr/local/bin/nvidia-container-runtime")
			h.Equal(generated, h.read(dir+"/config.toml"))
			h.NotContains(render(map[string]runtime{"nvidia": {BinaryName: "theirs"}}), "runtimes.nvidia", "k3s adds its own then")

			h.write(dir+"/config.toml", render(nil))
			h.Contains(h.dump(dir+"/config.toml"), `runtime_type = "io.containerd.nvidia.v2"`)
			h.Contains(h.dump(dir+"/config.toml"), "/opt/custom-cni")
			h.Contains(h.must("nvshim", "install", "--old-names"), "Nothing to change.\n")

			// NVIDIA's runtime is installed again, so k3s adds its own handler and skips ours.
			theirs := nvidiasHandler
			if h.containerdAtLeast(2, 0) {
				theirs = strings.ReplaceAll(theirs, "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")
			}
			h.write(dir+"/config.toml", render(map[string]runtime{"nvidia": {BinaryName: "theirs"}})+theirs)
			h.Contains(h.diagnose(), "belongs to another runtime")
			h.Contains(h.nvshimFails(1, "install", "--replace"), "which k3s adds when it finds NVIDIA's runtime")
			h.write(dir+"/config.toml", render(nil)+strings.ReplaceAll(theirs, ".nvidia", ".nvidia-cdi"))
			h.Contains(h.nvshimFails(1, "install", "--replace-all"), "nvidia-cdi already, which k3s adds")

			h.write(dir+"/config.toml", render(nil))
			h.must("nvshim", "uninstall")
			h.write(dir+"/config.toml", generated)
			h.Equal(original, h.snapshot(dir))
		}

		h.must("nvshim", "install")
		h.NoError(os.Remove(dir + "/config.toml"))
		h.Contains(h.must("nvshim", "uninstall"), dir+name, "k3s's generated file is not needed to undo the edit")
	})
}

func TestInstallEditsTheTemplateOfMicroK8s(t *testing.T) {
	onPlainHost(t, func(h *host) {
		const data = "/var/snap/microk8s/77"
		const source, generated = data + "/args/containerd-template.toml", data + "/args/containerd.toml"
		original := h.hostFixture("microk8s-template")
		h.write(source, original)
		h.NoError(errors.Join(shell.Link("/var/snap/microk8s/current", "77"), shell.Link("/snap/microk8s/current", "77")))
		h.write("/snap/microk8s/77/meta/snap.yaml", "name: microk8s\nconfinement: classic\n")
		start := func() (stop func()) {
			variables := strings.NewReplacer("${SNAPSHOTTER}", "native", "${RUNTIME}", "runc", "${RUNTIME_TYPE}", node.StockRuntime, "${SNAP_DATA}", data)
			return h.startAsMicroK8s("/snap/microk8s/77/bin/containerd", generated, variables.Replace(h.read(source)))
		}
		dockers := h.snapshot("/etc/containerd")

		stop := start()
		h.Contains(h.must("nvshim", "install", "--default"), "run: systemctl restart snap.microk8s.daemon-containerd\n")
		h.Regexp(`warn containerd: .* has changed since it started => run systemctl restart snap.microk8s.daemon-containerd`, h.diagnose())
		stop()
		stop = start()
		h.Regexp(ownType+"|"+node.Shim, h.dump(generated))
		h.Contains(h.dump(generated), `default_runtime_name = "nvidia"`)
		h.Contains(h.must("nvshim", "install", "--default"), "Nothing to change.\n")
		h.NotContains(h.diagnose(), "containerd:")

		h.must("nvshim", "uninstall")
		h.Equal(original, h.read(source))
		h.Regexp(`containerd: .*/containerd.toml has the handler, but MicroK8s will erase it`, h.diagnose())
		stop()
		h.Contains(h.must("nvshim", "install", "--dry-run"), "containerd-template.toml", "a stopped MicroK8s is still the containerd with CRI")
		h.write("/snap/microk8s/77/meta/snap.yaml", "name: microk8s\nconfinement: strict\n")
		h.Contains(h.nvshimFails(1, "install"), "strictly confined")
		h.Equal(dockers, h.snapshot("/etc/containerd"))
	})
}

func TestInstallGivesK0sADropIn(t *testing.T) {
	onPlainHost(t, func(h *host) {
		const generated, dropIn, merged = "/etc/k0s/containerd.toml", "/etc/k0s/containerd.d/99-nvshim.toml", "/run/k0s/containerd-cri.toml"
		h.NoError(errors.Join(
			shell.Link("/var/lib/k0s/bin/containerd", "/usr/local/bin/containerd"),
			shell.Link("/etc/systemd/system/multi-user.target.wants/k0scontroller.service", "../k0scontroller.service")))
		h.write("/etc/k0s/containerd.d/10-cni.toml", "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\nconf_dir = \"/opt/custom-cni\"\n")
		h.write(merged, version2Config)
		// k0s is stopped but enabled, so it wins even over a running containerd that has CRI.
		h.write(mainConfig, "version = 2\n")
		// Older releases of k0s merge the drop-ins themselves, and newer ones leave that to containerd 2.x.
		imports := []string{merged}
		if h.containerdAtLeast(2, 0) {
			imports = append(imports, "/etc/k0s/containerd.d/*.toml")
		}
		for _, imported := range imports {
			config := "# k0s_managed=true\nversion = 2\nimports = [\"" + imported + "\"]\n"
			h.write(generated, config)
			original := h.snapshot("/etc/k0s")
			output := h.must("nvshim", "install")
			h.Contains(output, "Created "+dropIn+"\n")
			h.Contains(output, "run: systemctl restart k0scontroller\n")
			h.Contains(output, "--pod-resources-socket=/var/lib/k0s/kubelet/pod-resources/kubelet.sock")
			h.Equal(config+version2Config, h.read(generated)+h.read(merged))
			h.Contains(h.dump(dropIn), ownType)
			h.Contains(h.must("nvshim", "install"), "Nothing to change.\n")
			h.must("nvshim", "uninstall")
			h.Equal(original, h.snapshot("/etc/k0s"))
		}

		// Without its first line, the file is the operator's.
		h.write(generated, version2Config)
		h.Contains(h.must("nvshim", "install"), "Edited "+generated+"\n")
	})
}

func TestInstallSaysWhatToAddWhereAnEditWouldNotLast(t *testing.T) {
	onPlainHost(t, func(h *host) {
		original := "# DO NOT EDIT: the provisioner overwrites this file.\n" + version2Config
		h.write(mainConfig, original)
		h.Regexp(`(?s)\[`+regexp.QuoteMeta(criV2)+`.runtimes.nvidia\]\n.*`+ownType+`.*add the lines above to the source of `+mainConfig, h.nvshimFails(1, "install"))
		h.Equal(original, h.read(mainConfig))

		original = strings.Replace(version2Config, `name = "runc"`, `name = "nvidia"`, 1) + nvidiasHandler + "    SystemdCgroup = true\n"
		h.write(mainConfig, original)
		h.write("/etc/systemd/system/nodeadm-config.service", "[Service]\n")
		lines, complaint, _ := strings.Cut(h.nvshimFails(1, "install", "--replace"), "nvshim: ")
		h.Contains(complaint, "add the lines above to spec.containerd.config in the node's NodeConfig")
		h.Equal(original, h.read(mainConfig))
		h.NoFileExists(installState)

		// nodeadm merges the NodeConfig into its own settings key by key, so the lines have to override NVIDIA's.
		h.write(mainConfig, h.mergeTOML(original, lines))
		h.Contains(h.dump(mainConfig), node.Shim)
		h.NotContains(h.dump(mainConfig), "nvidia-container-runtime")
		h.Contains(h.must("nvshim", "install", "--replace"), "Nothing to change.\n")

		h.write(mainConfig, original)
		h.Contains(h.must("nvshim", "install", "--replace", "--edit-generated"), "Edited "+mainConfig)
		h.Regexp(`containerd: .* has the handler, but EKS will erase it`, h.diagnose())
		h.Contains(h.must("nvshim", "install", "--replace"), "Nothing to change.\nThe handler is lost when")
		h.must("nvshim", "uninstall")
		h.Equal(original, h.read(mainConfig))
	})
}

// mergeTOML returns base with the keys of patch. The decoder keeps what a map already holds.
func (h *host) mergeTOML(base, patch string) string {
	h.Helper()
	var merged map[string]any
	h.NoError(errors.Join(toml.Unmarshal([]byte(base), &merged), toml.Unmarshal([]byte(patch), &merged)))
	text, err := toml.Marshal(merged)
	h.NoError(err)
	return string(text)
}
