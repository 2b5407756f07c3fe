package main

import (
	"github.com/spf13/cobra"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/text"
	"nvshim/gpu"
	"nvshim/gpu/probe"
	"nvshim/shim"
)

// limitCommand is run as a hook by shims that may be of an earlier release, and by the CDI files
// that they wrote, so it must keep accepting its flags.
func limitCommand() *cobra.Command {
	var limits probe.MemoryLimits
	cmd := &cobra.Command{
		Use:    probe.LimitVerb + " [UUID...]",
		Short:  "Limit a container's GPU memory (runs as the container's prestart hook)",
		Hidden: true,
		RunE: func(cmd *cobra.Command, uuids []string) error {
			if len(uuids)+len(limits.Shares)+len(limits.Minors) == 0 {
				return usageError("expected a UUID, --share or --minor")
			}
			limits.UUIDs = uuids
			limits.Inventory = func() (*gpu.Inventory, error) {
				settings, err := config.Load()
				if err != nil {
					return nil, err
				}
				return gpu.CurrentInventory(cmd.Context(), settings)
			}
			err := limits.Apply(cmd.InOrStdin())
			if err != nil {
				shim.ReportHookFailure(text.Printable(err.Error()))
			}
			return err
		},
	}
	cmd.Flags().StringVar(&limits.NVML, "nvml", "", "path of the NVML library")
	cmd.Flags().Uint64Var(&limits.Soft, "soft", 0, "soft limit in bytes")
	cmd.Flags().Uint64Var(&limits.Hard, "hard", 0, "hard limit in bytes")
	cmd.Flags().StringArrayVar(&limits.Shares, "share", nil, "a share of a GPU, as UUID,BYTES,ID")
	cmd.Flags().UintSliceVar(&limits.Minors, "minor", nil, "minor of a GPU's node, in place of --nvml and a UUID")
	cmd.Flags().StringToInt64Var(&limits.Allocated, "allocated", nil, "hard limit of the allocation on a GPU of --minor, as UUID=BYTES")
	return cmd
}
