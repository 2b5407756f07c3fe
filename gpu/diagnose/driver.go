package diagnose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"nvshim/gpu"
	"nvshim/gpu/internal/driver"
	"nvshim/gpu/internal/kernel"
	"nvshim/gpu/internal/nodes"
	"nvshim/gpu/internal/rootfs"
)

// Driver probes, and checks what the probe needs and finds. The inventory is nil if
// it failed.
func Driver(ctx context.Context, settings gpu.Settings) (*gpu.Inventory, []Finding) {
	inv, err := gpu.Probe(ctx, settings)
	module := checkModules(err)
	findings := []Finding{checkKernel(), module, checkLibraries(inv, err, module)}
	for _, c := range []struct {
		check Check
		run   func(Check, *gpu.Inventory) Finding
	}{{"GPUs", checkGPUs}, {"device nodes", checkNodes}, {"persistence mode", checkPersistence}} {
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

// checkModules follows the probe, which has tried to load them.
func checkModules(probeErr error) Finding {
	const check Check = "kernel modules"
	version, err := kernel.Host.ModuleVersion()
	if majors, _ := kernel.Host.Majors(); err != nil || majors.UVM == 0 {
		return check.FailWith(cmp.Or(probeErr, err, errors.New("nvidia-uvm was unloaded just now: try again")))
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
	if folder, other := driver.Best(inv.Facts.Locations.Searches(d.Version, kernel.Host), d.Version).OtherVersion(d.Version); other != "" {
		return check.Warn(fmt.Sprintf("the module is %s, but %s has libraries of %s", d.Version, folder, other), "reboot to finish the upgrade, or remove the other version's files")
	}
	if d.View == "" {
		return check.OK(fmt.Sprintf("%d files of %s, mounted one by one because %s", len(d.Files), d.Version, d.WhyNoView))
	}
	return check.OK(fmt.Sprintf("%d files of %s, in %s", len(d.Files), d.Version, d.View))
}

func checkGPUs(check Check, inv *gpu.Inventory) Finding {
	const fix = "look for its Xid in the kernel log, then reset it or reboot"
	for _, g := range inv.GPUs {
		if problem := cmp.Or(g.Fault, g.Trouble); problem != "" {
			return check.Fail(fmt.Sprintf("GPU %d is not usable (%s)", g.Index, problem), fix)
		}
	}
	if cards := len(inv.Facts.Kernel.Cards); len(inv.GPUs) == 0 || len(inv.GPUs) < cards {
		return check.Fail(fmt.Sprintf("NVML lists %d GPUs, and the kernel %d", len(inv.GPUs), cards), "check that nvidia-smi lists them, and look for NVRM messages in the kernel log")
	}
	return check.OK(fmt.Sprintf("%d, all answering", len(inv.GPUs)))
}

// checkNodes follows the probe, which has made those that it could.
func checkNodes(check Check, inv *gpu.Inventory) Finding {
	host, err := nodes.ReadHost(kernel.Host, inv.Driver.Root)
	if err != nil {
		return check.FailWith(err)
	}
	all := append(host.UVM(), host.Control())
	for _, g := range inv.GPUs {
		if g.Fault == "" {
			all = append(all, host.GPU(g.Minor))
		}
	}
	for _, node := range all {
		if !node.IsAt(node.Path) {
			return check.Fail(fmt.Sprintf("%s is not the device %d:%d, and cannot be made so", node.Path, node.Major, node.Minor), "remove it, and run nvshim probe")
		}
		if link := node.CharLink(); !node.IsAt(link) {
			return check.Fail(fmt.Sprintf("%s does not lead to %s, so a systemd reload may cut containers off", link, node.Path), "remove it, and run nvshim probe")
		}
	}
	if i := slices.IndexFunc(all, func(n nodes.Node) bool { return n.Mode&0o006 != 0o006 && (n.GID == 0 || n.Mode&0o060 != 0o060) }); i >= 0 {
		return check.Warn(fmt.Sprintf("only root can open %s", all[i].Path), "load the module with NVreg_DeviceFileMode=0666, or give the nodes a group")
	}
	return check.OK(fmt.Sprintf("%d, each with its /dev/char link", len(all)))
}

func checkPersistence(check Check, inv *gpu.Inventory) Finding {
	var cold []string
	for _, g := range inv.GPUs {
		if g.Persistent != nil && !*g.Persistent {
			cold = append(cold, fmt.Sprint(g.Index))
		}
	}
	if len(cold) > 0 {
		return check.Warn("it is off for GPU "+strings.Join(cold, ", ")+", so each first use takes seconds", "run systemctl enable --now nvidia-persistenced")
	}
	return check.OK("it is on wherever it is supported")
}

// Cgroups checks that the kernel can keep a container from a device.
func Cgroups() Finding {
	const check Check = "cgroups"
	if kernel.Host.HasCgroupV2() {
		return check.OK("v2")
	}
	if _, err := os.Stat("/sys/fs/cgroup/devices/devices.allow"); err != nil {
		return check.Fail("neither cgroup v2 nor the devices controller of v1 is mounted, so GPUs cannot be isolated", "mount cgroup2 on /sys/fs/cgroup")
	}
	return check.OK("v1, which has no GPU memory limits")
}
