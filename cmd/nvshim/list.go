package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"nvshim/gpu"
)

const unknown = "unknown"

func printInventory(out io.Writer, inventory *gpu.Inventory) error {
	var text strings.Builder
	driver := inventory.Driver
	fmt.Fprintf(&text, "Driver:  %s (CUDA %s)\n", driver.Version, cmp.Or(inventory.CUDAVersion, unknown))
	if !driver.HasCUDA() {
		fmt.Fprintf(&text, "Warning: libcuda.so.%s was not found, so CUDA will not work\n", driver.Version)
	}
	if driver.View != "" {
		fmt.Fprintf(&text, "Files:   %d, mounted together from %s\n\n", len(driver.Files), driver.View)
	} else {
		fmt.Fprintf(&text, "Files:   %d, mounted one by one because %s\n\n", len(driver.Files), driver.WhyNoView)
	}

	text.WriteString("INDEX\tUUID\tMODEL\tMEMORY\tBUS ID\tNODE\n")
	for _, g := range inventory.GPUs {
		if g.Fault != "" {
			fmt.Fprintf(&text, "%d\tunusable: %s\t-\t-\t-\t-\n", g.Index, g.Fault)
			continue
		}
		memory := unknown
		if g.MemoryBytes > 0 {
			memory = fmt.Sprintf("%d MiB", g.MemoryBytes>>20)
		}
		fmt.Fprintf(&text, "%d\t%s\t%s\t%s\t%s\t/dev/nvidia%d\n", g.Index, g.UUID, cmp.Or(g.Model, unknown), memory, cmp.Or(g.BusID, unknown), g.Minor)
	}

	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(table, text.String()); err != nil {
		return err
	}
	return table.Flush()
}
