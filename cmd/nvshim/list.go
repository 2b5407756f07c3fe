package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/config"
	"nvshim/gpu"
	"nvshim/gpu/probe"
)

func listCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the GPUs, their MIG devices and links, and the driver",
		Long: `List the GPUs and the driver, as a container started now would get them.
To select a device, put its INDEX or UUID in NVIDIA_VISIBLE_DEVICES.

If the stored inventory is out of date, this command probes the GPUs. When run as
root, it also probes if a GPU supports MIG, because only a probe shows that MIG
mode was switched on or off.`,
		Example: "  nvshim list\n  nvshim list --json | jq -r '.gpus[].uuid'",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return list(cmd, gpu.RecentInventory) },
	}
	addJSONFlag(cmd)
	return cmd
}

func probeCommand() *cobra.Command {
	var worker bool
	cmd := &cobra.Command{
		Use:   "probe",
		Short: "Ask NVML about the GPUs now, and store the answer",
		Long: `Ask NVML about the GPUs now, store the answer and list it. The shim does this by
itself whenever the GPUs or the driver have changed. If you run this command at
boot, the first container does not have to wait for a probe.

As root, the probe also loads the kernel modules and creates the device nodes, which
rootless engines need once after each boot. An ordinary user's answer is stored in
$XDG_RUNTIME_DIR, and serves only that user.`,
		Example: "  sudo nvshim probe",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if worker {
				return probe.Serve(cmd.InOrStdin())
			}
			return list(cmd, gpu.Probe)
		},
	}
	addJSONFlag(cmd)
	cmd.Flags().BoolVar(&worker, probe.WorkerFlag, false, "run as the child process that loads NVML")
	cmd.Flags().Lookup(probe.WorkerFlag).Hidden = true
	return cmd
}

// listing is the part of the inventory that scripts may rely on.
type listing struct {
	Driver struct {
		Version     string `json:"version"`
		CUDAVersion string `json:"cudaVersion,omitempty"`
		HasCUDA     bool   `json:"hasCUDA"`
		Root        string `json:"root"`
		Files       int    `json:"files"`
		View        string `json:"view,omitempty"`
		WhyNoView   string `json:"whyNoView,omitempty"`
	} `json:"driver"`
	GPUs []gpu.GPU `json:"gpus"`
	// Warnings come from the probe.
	Warnings []string `json:"warnings,omitempty"`
}

func list(cmd *cobra.Command, getInventory inventorySource) error {
	settings, err := config.Load()
	if err != nil {
		return err
	}
	inventory, err := getInventory(cmd.Context(), settings)
	if err != nil {
		return err
	}
	l, d := listing{GPUs: append([]gpu.GPU{}, inventory.GPUs...), Warnings: inventory.Warnings}, inventory.Driver
	l.Driver.Version, l.Driver.CUDAVersion, l.Driver.HasCUDA = d.Version, inventory.CUDAVersion, d.HasCUDA()
	l.Driver.Root, l.Driver.Files, l.Driver.View, l.Driver.WhyNoView = d.Root, len(d.Files), d.View, d.WhyNoView
	return show(cmd, l, tabulateListing)
}

func tabulateListing(t *table, l listing) {
	driver := l.Driver
	t.row(fmt.Sprintf("Driver:  %s (CUDA %s)", driver.Version, cmp.Or(driver.CUDAVersion, unknown)))
	if driver.Root != "/" {
		t.row("Root:    " + driver.Root)
	}
	if !driver.HasCUDA {
		t.row(fmt.Sprintf("Warning: libcuda.so.%s was not found, so CUDA will not work", driver.Version))
	}
	for _, warning := range l.Warnings {
		t.row("Warning: " + warning)
	}
	if driver.View != "" {
		t.row(fmt.Sprintf("Files:   %d, mounted together from %s", driver.Files, driver.View))
	} else {
		t.row(fmt.Sprintf("Files:   %d, mounted one by one because %s", driver.Files, driver.WhyNoView))
	}

	t.row()
	t.row("INDEX", "UUID", "MODEL", "MEMORY", "BUS ID", "NUMA", "NODE")
	for _, g := range l.GPUs {
		index, numa := strconv.Itoa(g.Index), unknown
		if g.Fault != "" {
			t.row(index, "unusable: "+g.Fault, "-", "-", cmp.Or(g.BusID, unknown), "-", "-")
			continue
		}
		if g.NUMANode != nil {
			numa = strconv.Itoa(*g.NUMANode)
		}
		t.row(index, g.UUID, cmp.Or(g.Model, unknown), mebibytes(g.MemoryBytes), cmp.Or(g.BusID, unknown), numa, fmt.Sprint("/dev/nvidia", g.Minor))
		for _, mig := range g.MIG {
			t.row(fmt.Sprint(index, ":", mig.Index), mig.UUID, "MIG "+cmp.Or(mig.Profile, unknown), mebibytes(mig.MemoryBytes), "-", "-", "-")
		}
	}
	if slices.ContainsFunc(l.GPUs, func(g gpu.GPU) bool { return len(g.Links) > 0 }) {
		t.row()
		tabulateLinks(t, l.GPUs)
	}
}

// tabulateLinks uses the abbreviations of `nvidia-smi topo`.
func tabulateLinks(t *table, gpus []gpu.GPU) {
	header := []string{"LINKS"}
	for _, g := range gpus {
		header = append(header, strconv.Itoa(g.Index))
	}
	t.row(header...)
	for _, g := range gpus {
		cells := slices.Repeat([]string{"-"}, len(gpus))
		for _, link := range g.Links {
			cells[link.To] = cmp.Or(string(link.PCIe), unknown)
			if link.NVLinks > 0 {
				cells[link.To] = fmt.Sprint("NV", link.NVLinks)
			}
		}
		t.row(append([]string{strconv.Itoa(g.Index)}, cells...)...)
	}
}

func mebibytes(bytes uint64) string {
	if bytes == 0 {
		return unknown
	}
	return fmt.Sprintf("%d MiB", bytes>>20)
}
