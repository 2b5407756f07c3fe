package diagnose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"nvshim/gpu"
	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/rootfs"
	"nvshim/internal/problem"
)

// Driver runs a probe, and checks both what the probe needs and what it finds. The inventory is
// nil if the probe failed.
func Driver(ctx context.Context, settings gpu.Settings) (*gpu.Inventory, []Finding) {
	inv, err := gpu.Probe(ctx, settings)
	module := checkModules(err)
	findings := []Finding{checkKernel(), module, checkLibraries(inv, err, module)}
	for _, c := range []struct {
		check Check
		run   func(Check, *gpu.Inventory) Finding
	}{
		{"probe", checkProbe},
		{"GPUs", checkGPUs},
		{"fabric", checkFabric},
		{"device nodes", checkNodes},
		{"persistence mode", checkPersistence},
		{"memory limits", checkLimits},
	} {
		if err != nil {
			findings = append(findings, c.check.Skip("the probe failed"))
		} else {
			findings = append(findings, c.run(c.check, inv))
		}
	}
	return inv, findings
}

func checkKernel() Finding {
	const check Check = "kernel"
	root, err := rootfs.Open("/", "/")
	if err == nil {
		err = errors.Join(root.Close(), kernel.Host.CheckSupported())
	}
	if err != nil {
		return check.FailWith(err)
	}
	return check.OK("Linux " + kernel.Host.Release())
}

// checkModules must run after the probe, which tries to load the modules.
func checkModules(probeErr error) Finding {
	const check Check = "kernel modules"
	version, err := kernel.Host.ModuleVersion()
	majors, _ := kernel.Host.Majors()
	if err != nil || majors.UVM == 0 {
		unloaded := problem.Causef("nvidia-uvm was unloaded just now").Remedyf("try again")
		return check.FailWith(cmp.Or(probeErr, err, error(unloaded)))
	}
	return check.OK("nvidia " + version + " and nvidia-uvm")
}

func checkLibraries(inv *gpu.Inventory, probeErr error, module Finding) Finding {
	const check Check = "libraries"
	switch {
	case module.Status == Fail:
		return check.Skip("the modules are not loaded")
	case probeErr != nil:
		return check.FailWith(probeErr)
	}
	d := inv.Driver
	if !d.HasCUDA() {
		return check.Fail("libcuda.so."+d.Version+" was not found", "install the driver's CUDA library (libcuda1, libnvidia-compute or nvidia-driver-cuda-libs)")
	}
	search := driver.Best(inv.Facts.Locations.Searches(d.Version, kernel.Host), d.Version)
	if folder, other := search.OtherVersion(d.Version); other != "" {
		return check.Warn(fmt.Sprintf("the module is %s, but %s has libraries of %s", d.Version, folder, other),
			"reboot to finish the upgrade, or remove the other version's files")
	}
	if !d.HasTool("nvidia-smi") {
		return check.Warn("nvidia-smi was not found, so containers will lack it", "install it, or add its folder to the search_paths setting")
	}
	if d.View == "" {
		return check.OK(fmt.Sprintf("%d files of %s, mounted one by one because %s", len(d.Files), d.Version, d.WhyNoView))
	}
	return check.OK(fmt.Sprintf("%d files of %s, in %s", len(d.Files), d.Version, d.View))
}

func checkProbe(check Check, inv *gpu.Inventory) Finding {
	if len(inv.Warnings) == 0 {
		return check.OK("it had no warnings")
	}
	var causes, remedies []string
	for _, warning := range inventory.WarningsOf(inv) {
		cause, remedy := causeAndRemedy(warning)
		causes, remedies = append(causes, cause), append(remedies, remedy)
	}
	return check.Warn(strings.Join(causes, "; also "), strings.Join(remedies, "; also "))
}

func checkGPUs(check Check, inv *gpu.Inventory) Finding {
	var unusable, advice []string
	for _, g := range inv.GPUs {
		reason := cmp.Or(g.Fault, g.Trouble)
		switch {
		case g.Unlisted:
			unusable = append(unusable, reason)
		case reason != "":
			address := cmp.Or(g.BusID, "an unknown address")
			unusable = append(unusable, fmt.Sprintf("GPU %d is not usable (%s) at %s", g.Index, reason, address))
		case g.Advice != "":
			advice = append(advice, fmt.Sprintf("for GPU %d, %s", g.Index, g.Advice))
		}
	}
	found := fmt.Sprintf("%d, all answering", len(inv.GPUs))
	excluded := len(inv.Facts.Kernel.Cards) - len(inv.GPUs)
	if excluded > 0 {
		found += fmt.Sprintf(", and %d excluded by NVreg_ExcludedGpus, a device cgroup or the removal of a node", excluded)
	}
	switch {
	case len(unusable) > 0:
		return check.Fail(strings.Join(unusable, "; "), "look for the GPU's address in the kernel log's NVRM messages, then reset the GPU or reboot")
	case len(inv.GPUs) == 0 && len(inv.Facts.Kernel.WithheldNodes) > 0:
		return check.FailWith(device.Withheld(inv.Facts.Kernel.WithheldNodes...))
	case len(inv.GPUs) == 0:
		return check.Fail(fmt.Sprintf("NVML lists no GPU, and the kernel lists %d", len(inv.Facts.Kernel.Cards)),
			"check that nvidia-smi lists them, and look for NVRM messages in the kernel log")
	case len(advice) > 0:
		return check.Warn(strings.Join(advice, "; "), "restart nvidia-imex on the nodes of that domain")
	}
	return check.OK(found)
}

// checkFabric checks that the fabric manager has set up the host's NVSwitches. Until it has, CUDA
// fails with error 802, although nvidia-smi works.
func checkFabric(check Check, inv *gpu.Inventory) Finding {
	const fix = "install the fabric manager of the driver's version, run systemctl enable --now nvidia-fabricmanager, and read its log"
	joined := false
	for _, g := range inv.GPUs {
		if g.Fabric != "" && g.Fabric != device.FabricReady {
			return check.Fail(fmt.Sprintf("CUDA cannot start, because GPU %d is %s", g.Index, g.Fabric), fix)
		}
		joined = joined || g.Fabric != ""
	}
	switch {
	case joined:
		return check.OK("the GPUs have joined it")
	case !kernel.Host.NeedsFabricManager():
		return check.Skip("this host has no NVSwitch")
	case !fabricManagerRuns():
		return check.Fail("CUDA cannot start, because this host has NVSwitches and no fabric manager is running", fix)
	}
	return check.OK("the fabric manager is running")
}

// fabricManagerRuns looks for that daemon among the processes of this PID namespace.
func fabricManagerRuns() bool {
	processes, _ := procfs.AllProcs()
	return slices.ContainsFunc(processes, func(process procfs.Proc) bool {
		// The kernel cuts the name nv-fabricmanager to 15 characters.
		name, _ := process.Comm()
		return name == "nv-fabricmanage"
	})
}

// checkNodes must run after the probe, which tries to create the nodes.
func checkNodes(check Check, inv *gpu.Inventory) Finding {
	scope := host.Scope{DriverRoot: inv.Driver.Root}
	for _, d := range device.All(inv.GPUs) {
		scope.Cards = append(scope.Cards, kernel.Card{BusID: d.GPU.BusID, Minor: d.GPU.Minor})
	}
	snapshot, err := host.Read(kernel.Host, scope)
	if err != nil {
		return check.FailWith(err)
	}
	all := snapshot.ForCUDA()
	for _, node := range all {
		if !node.IsAt(node.Path) {
			return check.Fail(fmt.Sprintf("%s is not the device %d:%d, and cannot be made so", node.Path, node.Major, node.Minor),
				"remove it, and run nvshim probe")
		}
		if link := node.CharLink(); !node.IsAt(link) {
			return check.Fail(fmt.Sprintf("%s does not lead to %s, so a systemd reload may cut containers off", link, node.Path),
				"remove it, and run nvshim probe")
		}
	}
	if i := slices.IndexFunc(all, func(n host.Node) bool { return n.Mode&0o006 != 0o006 && (n.GID == 0 || n.Mode&0o060 != 0o060) }); i >= 0 {
		return check.Warn(fmt.Sprintf("only root can open %s", all[i].Path),
			"load the module with NVreg_DeviceFileMode=0666, or with 0660 and a group in NVreg_DeviceFileGID")
	}
	return check.OK(fmt.Sprintf("%d, each with its /dev/char link", len(all)))
}

func checkPersistence(check Check, inv *gpu.Inventory) Finding {
	var notPersistent []string
	for _, g := range inv.GPUs {
		if g.Persistent != nil && !*g.Persistent {
			notPersistent = append(notPersistent, device.Device{GPU: &g}.Index())
		}
	}
	if len(notPersistent) > 0 {
		return check.Warn("it is off for GPU "+strings.Join(notPersistent, ", ")+", so each first use takes seconds",
			"run systemctl enable --now nvidia-persistenced")
	}
	return check.OK("it is on wherever it is supported")
}

// Cgroups checks that the kernel can deny a container access to a device.
func Cgroups() Finding {
	const check Check = "cgroups"
	if kernel.Host.HasCgroupV2() {
		return check.OK("v2")
	}
	if _, err := os.Stat("/sys/fs/cgroup/devices/devices.allow"); err != nil {
		return check.Fail("neither cgroup v2 nor the devices controller of v1 is mounted, so GPUs cannot be isolated",
			"mount cgroup2 on /sys/fs/cgroup")
	}
	return check.OK("v1, which has no GPU memory limits")
}
