// Command nvshim inspects the host's GPUs for people, and probes them for the
// shim.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/version"
	"nvshim/gpu"
	"nvshim/gpu/probe"
)

func main() {
	root := &cobra.Command{
		Use:           "nvshim",
		Short:         "Inspect the GPUs that io.containerd.nvidia.v2 gives to containers",
		Version:       fmt.Sprintf("%s (revision %s)", version.Version, version.Revision),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(listCommand(), probeCommand())
	if err := root.Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "nvshim:", err)
		os.Exit(1)
	}
}

func listCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "List the GPUs and the driver",
		Long: `List the GPUs and the driver, as a container started now would get them.
Use INDEX or UUID in NVIDIA_VISIBLE_DEVICES. If the stored inventory is out of
date, this probes the GPUs, which needs root.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return show(cmd, gpu.CurrentInventory) },
	}
}

func probeCommand() *cobra.Command {
	var worker bool
	cmd := &cobra.Command{
		Use:   "probe",
		Short: "Ask NVML about the GPUs now, and store the answer",
		Long: `Ask NVML about the GPUs now, store the answer and list it. The shim does this by
itself whenever the GPUs or the driver have changed. Running it at boot spares
the first container the wait. It needs root.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if worker {
				return probe.Serve(cmd.InOrStdin())
			}
			return show(cmd, gpu.Probe)
		},
	}
	cmd.Flags().BoolVar(&worker, probe.WorkerFlag, false, "be the child process that loads NVML")
	cmd.Flags().Lookup(probe.WorkerFlag).Hidden = true
	return cmd
}

func show(cmd *cobra.Command, take func(context.Context, gpu.Settings) (*gpu.Inventory, error)) error {
	settings, err := config.Load()
	if err != nil {
		return err
	}
	// The probe has its own process group, so Ctrl-C has to be passed on.
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	inventory, err := take(ctx, settings)
	if err != nil {
		return err
	}
	return printInventory(cmd.OutOrStdout(), inventory)
}
