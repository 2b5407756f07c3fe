package main

import (
	"github.com/spf13/cobra"

	"nvshim/gpu/probe"
)

// limitCommand is a hook that running shims call, so its flags must stay.
func limitCommand() *cobra.Command {
	var limits probe.MemoryLimits
	cmd := &cobra.Command{
		Use:    probe.LimitVerb + " UUID...",
		Short:  "Limit a container's GPU memory, as its prestart hook",
		Hidden: true,
		Args:   cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, uuids []string) error {
			limits.UUIDs = uuids
			return limits.Apply(cmd.InOrStdin())
		},
	}
	cmd.Flags().StringVar(&limits.NVML, "nvml", "", "path of NVML")
	cmd.Flags().Uint64Var(&limits.Soft, "soft", 0, "soft limit in bytes")
	cmd.Flags().Uint64Var(&limits.Hard, "hard", 0, "hard limit in bytes")
	return cmd
}
