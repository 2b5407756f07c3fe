package main

import (
	"github.com/spf13/cobra"

	"nvshim/cmd/internal/text"
	"nvshim/gpu/probe"
	"nvshim/shim"
)

// limitCommand is run as a hook by shims that may be of an earlier release, so its flags
// must not change.
func limitCommand() *cobra.Command {
	var limits probe.MemoryLimits
	cmd := &cobra.Command{
		Use:    probe.LimitVerb + " UUID...",
		Short:  "Limit a container's GPU memory (runs as the container's prestart hook)",
		Hidden: true,
		Args:   cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, uuids []string) error {
			limits.UUIDs = uuids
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
	return cmd
}
