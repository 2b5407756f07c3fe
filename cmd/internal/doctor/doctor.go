// Package doctor checks the chain from the kernel module to kubelet.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/version"
	"nvshim/gpu"
	"nvshim/gpu/deviceplugin"
	"nvshim/gpu/diagnose"
)

// Report has a finding for each check, in the order of the chain.
type Report struct {
	Findings []diagnose.Finding `json:"findings"`
}

// Failed reports whether something keeps GPU containers from working.
func (r Report) Failed() bool {
	return slices.ContainsFunc(r.Findings, func(f diagnose.Finding) bool { return f.Status == diagnose.Fail })
}

// Examine probes as a container's start would, and changes nothing else.
func Examine(ctx context.Context, findContainerd func() (containerd.Host, error)) Report {
	settings, err := config.Load()
	findings := []diagnose.Finding{checkSettings(settings, err)}
	inventory, driverFindings := diagnose.Driver(ctx, settings)
	findings = append(findings, driverFindings...)

	host, err := findContainerd()
	var effective containerd.Effective
	if err == nil {
		effective, err = host.Current(ctx)
	}
	hasKubelet := diagnose.HasKubelet(settings)
	return Report{Findings: append(findings,
		checkShim(ctx),
		checkRuntime(ctx, host, effective),
		diagnose.Cgroups(),
		checkHandler(host, effective, err, hasKubelet),
		diagnose.CDI(inventory),
		checkHealth(),
		diagnose.Plugin(ctx, settings),
		checkPolicy(settings, effective, hasKubelet),
	)}
}

func checkSettings(settings gpu.Settings, err error) diagnose.Finding {
	const check diagnose.Check = "settings"
	if err != nil {
		return check.FailWith(err)
	}
	if len(settings.Warnings) > 0 {
		return check.Warn(settings.Warnings[0], "edit "+config.Path)
	}
	for _, path := range []string{config.Path, config.ToolkitPath} {
		if _, err := os.Stat(path); err == nil {
			return check.OK(path)
		}
	}
	return check.OK("the defaults")
}

// firstLine returns the start of what a program prints.
func firstLine(ctx context.Context, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	output, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
	line, _, _ := strings.Cut(string(output), "\n")
	return line, err
}

func checkShim(ctx context.Context) diagnose.Finding {
	const check diagnose.Check = "shim"
	shim, err := gpu.FindShim()
	if err != nil {
		return check.FailWith(err)
	}
	line, err := firstLine(ctx, shim, "-version")
	if err != nil || !strings.Contains(line, " "+version.Version+" (revision "+version.Revision) {
		return check.Fail(fmt.Sprintf("%s says %q, but nvshim is %s", shim, line, version.Version), "install both from one release")
	}
	return check.OK(shim + " " + version.Version)
}

func checkRuntime(ctx context.Context, host containerd.Host, effective containerd.Effective) diagnose.Finding {
	const check diagnose.Check = "runc"
	names := []string{"runc", filepath.Join(filepath.Dir(host.Program), "runc")}
	if host.Program == "" {
		names = config.Runtimes()
	}
	for _, handler := range effective.Handlers() {
		if binary := handler.Text("options BinaryName"); handler.IsOurs() && binary != "" {
			names = []string{binary}
		}
	}
	for _, name := range names {
		if program, err := exec.LookPath(name); err == nil {
			line, err := firstLine(ctx, program, "--version")
			if err != nil {
				return check.Fail(fmt.Sprintf("%s does not run (%v) %s", program, err, line), "reinstall it")
			}
			return check.OK(program + ": " + line)
		}
	}
	return check.Fail(names[0]+" was not found", "install runc on containerd's PATH, or name another runtime in the handler's BinaryName")
}

func checkHandler(host containerd.Host, effective containerd.Effective, err error, hasKubelet bool) diagnose.Finding {
	const check diagnose.Check = "containerd"
	// Only kubelet needs a handler: ctr names the runtime itself.
	complain := check.Warn
	if hasKubelet {
		complain = check.Fail
	}
	restart := "run " + strings.Join(host.RestartCommand(), " ")
	handlers := effective.Handlers()
	ours := slices.DeleteFunc(slices.Sorted(maps.Keys(handlers)), func(name string) bool { return !handlers[name].IsOurs() })
	switch {
	case errors.Is(err, containerd.ErrNotFound):
		return check.Skip("containerd was not found")
	case err != nil && host.Program == "":
		return check.FailWith(err)
	case err != nil:
		return check.Fail(fmt.Sprintf("containerd cannot read %s: %v", host.Config, err), "repair that file")
	case host.Started.IsZero():
		return check.Fail("containerd is not running with "+host.Config, restart)
	case len(ours) == 0 && handlers["nvidia"] != nil:
		return complain(fmt.Sprintf("the handler nvidia in %s is another runtime's", host.Config), "run nvshim install --replace")
	case len(ours) == 0:
		return complain(host.Config+" has no handler for this runtime", "run nvshim install")
	case effective.CRIDisabled():
		return complain(host.Config+" disables the CRI plugin", "take cri out of disabled_plugins")
	}
	for _, name := range ours {
		if path := handlers[name].Text("runtime_path"); path != "" {
			if _, err := exec.LookPath(path); err != nil {
				return check.Fail(fmt.Sprintf("the handler %s runs %s, which is missing", name, path), "run nvshim uninstall, then nvshim install")
			}
		}
	}
	if host.NeedsRestart() {
		return check.Warn("containerd's config has changed since it started", restart)
	}
	return check.OK(fmt.Sprintf("the handler %s in %s", strings.Join(ours, ", "), host.Config))
}

func checkHealth() diagnose.Finding {
	const check diagnose.Check = "GPU health"
	outages, err := deviceplugin.Outages(deviceplugin.DefaultHealthFile)
	if err != nil {
		return check.FailWith(err)
	}
	if len(outages) == 0 {
		return check.OK("the device plugin keeps no GPU out of service")
	}
	var devices []string
	for _, o := range outages {
		devices = append(devices, fmt.Sprintf("%s (%s)", o.UUID, o.Reason))
	}
	return check.Warn("the device plugin keeps out "+strings.Join(devices, ", "), "run nvshim health, then reset the GPU or run nvshim health clear")
}

func checkPolicy(settings gpu.Settings, effective containerd.Effective, hasKubelet bool) diagnose.Finding {
	const check diagnose.Check = "pod policy"
	if !hasKubelet {
		return check.Skip("this node has no kubelet")
	}
	if err := diagnose.Checkpoint(settings); err != nil {
		return check.FailWith(err)
	}
	if settings.Request.TrustPodEnv {
		return check.Warn("any pod can take any GPU, because trust_pod_env is set", "remove it from "+config.Path)
	}
	handlers := effective.Handlers()
	for _, name := range slices.Sorted(maps.Keys(handlers)) {
		binary := handlers[name].Text("options BinaryName")
		if resolved, _ := exec.LookPath(binary); strings.Contains(binary, "nvidia-container-runtime") && !leadsToShim(resolved) {
			return check.Warn(fmt.Sprintf("a pod can take any GPU through the handler %s, which is NVIDIA's runtime", name), "remove that handler from containerd's config")
		}
	}
	return check.OK("pods get only their allocation, unless privileged or in " + fmt.Sprint(settings.Request.TrustedNamespaces))
}

func leadsToShim(path string) bool {
	resolved, _ := filepath.EvalSymlinks(path)
	return filepath.Base(resolved) == containerd.ShimName
}
