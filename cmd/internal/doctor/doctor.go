// Package doctor checks everything that a GPU container needs, from the kernel module to
// kubelet.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/containerd"
	"nvshim/gpu"
	"nvshim/gpu/deviceplugin"
	"nvshim/gpu/diagnose"
	"nvshim/internal/problem"
)

// Report has a finding for each check. A check comes after those that it depends on.
type Report struct {
	Findings []diagnose.Finding `json:"findings"`
}

// Failed reports whether something keeps GPU containers from working.
func (r Report) Failed() bool {
	return slices.ContainsFunc(r.Findings, func(f diagnose.Finding) bool { return f.Status == diagnose.Fail })
}

// Examine runs the checks. It probes the GPUs as a container's start would, and changes
// nothing else. If the settings cannot be read, it skips the checks that depend on them,
// because the defaults may allow what the operator forbade, such as loading modules.
func Examine(ctx context.Context, findContainerd func() (containerd.Daemon, error)) Report {
	node := readContainerd(ctx, findContainerd)
	crio := readCRIO()

	var inventory *gpu.Inventory
	var hasKubelet bool
	var driverFindings, kubeletFindings []diagnose.Finding
	loaded, settingsErr := config.Read()
	if settingsErr == nil {
		inventory, driverFindings = diagnose.Driver(ctx, loaded.Settings)
		hasKubelet = diagnose.HasKubelet(loaded.Settings)
		waysToToolkit := slices.Concat(node.waysToToolkit(), crio.waysToToolkit())
		kubeletFindings = []diagnose.Finding{diagnose.PluginOrDRA(ctx, loaded.Settings, node.daemon.KubeletRoot()), checkPolicy(loaded.Settings, waysToToolkit)}
	} else {
		driverFindings = skip("kernel", "kernel modules", "libraries", "probe", "GPUs", "fabric", "device nodes", "persistence mode", "memory limits")
		kubeletFindings = skip("device plugin", policyCheck)
	}

	return Report{Findings: slices.Concat(
		[]diagnose.Finding{checkSettings(loaded, settingsErr)},
		driverFindings,
		[]diagnose.Finding{
			checkShim(ctx),
			checkOCIRuntime(ctx, node.daemon, node.Next),
			diagnose.Cgroups(),
			// If CRI-O is installed, kubelet may well use that instead.
			node.checkHandler(hasKubelet && crio == nil),
			node.checkCRI(),
			diagnose.CDI(inventory),
		},
		checkEngines(ctx, crio),
		[]diagnose.Finding{checkHealth()},
		kubeletFindings,
	)}
}

const badSettings = "the settings have a mistake"

func skip(checks ...diagnose.Check) []diagnose.Finding {
	var findings []diagnose.Finding
	for _, check := range checks {
		findings = append(findings, check.Skip(badSettings))
	}
	return findings
}

// warnOfAll makes one finding of several warnings, so that none hides another.
func warnOfAll(check diagnose.Check, warnings []problem.Problem) diagnose.Finding {
	var causes, remedies []string
	for _, warning := range warnings {
		causes, remedies = append(causes, warning.Cause), append(remedies, warning.Remedy)
	}
	return check.Warn(strings.Join(causes, "; also "), strings.Join(remedies, "; also "))
}

func checkSettings(loaded config.Result, err error) diagnose.Finding {
	const check diagnose.Check = "settings"
	switch {
	case err != nil:
		return check.FailWith(err)
	case len(loaded.Warnings) > 0:
		return warnOfAll(check, loaded.Warnings)
	default:
		return check.OK(cmp.Or(loaded.Source, "the defaults"))
	}
}

func checkHealth() diagnose.Finding {
	const check diagnose.Check = "GPU health"
	outages, err := deviceplugin.Outages(deviceplugin.DefaultHealthFile)
	if err != nil {
		return check.FailWith(err)
	}
	if len(outages) == 0 {
		return check.OK("no GPU is out of service")
	}
	var devices []string
	for _, o := range outages {
		devices = append(devices, fmt.Sprintf("%s (%s)", o.UUID, o.Reason))
	}
	return check.Warn("the device plugin or DRA driver keeps out "+strings.Join(devices, ", "), "run nvshim health, then reset the GPU or run nvshim health clear")
}
