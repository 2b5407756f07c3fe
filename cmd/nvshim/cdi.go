package main

import (
	"context"
	"time"

	"github.com/containerd/log"
	"github.com/spf13/cobra"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/text"
	"nvshim/gpu"
	"nvshim/gpu/cdi"
)

// watchInterval can be short, because a check that finds no change does not load NVML.
const watchInterval = 2 * time.Second

func cdiCommand() *cobra.Command {
	var output string
	var watch bool
	generate := &cobra.Command{
		Use:   "generate",
		Short: "Write a CDI spec for nvidia.com/gpu",
		Long: `Write a CDI spec for nvidia.com/gpu, with each GPU and MIG device by index and by
UUID, and "all". The spec names device numbers and driver files, which can change
at a reboot or a driver upgrade. With --watch, this command keeps running and
writes the spec again whenever they change.`,
		Example: "  sudo nvshim cdi generate --output /var/run/cdi/nvshim.yaml\n  sudo ctr run --rm --device nvidia.com/gpu=0 IMAGE demo nvidia-smi",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if watch {
				if output == "" {
					return usageError("--watch needs --output")
				}
				return keepCDICurrent(cmd.Context(), output)
			}
			spec, err := generateCDI(cmd.Context(), gpu.Probe)
			if err != nil {
				return err
			}
			for _, warning := range spec.Warnings() {
				cmd.PrintErrln("nvshim:", text.Printable(warning))
			}
			if output != "" {
				_, err = spec.Write(output)
				return err
			}
			content, err := spec.Encode("")
			if err == nil {
				_, err = cmd.OutOrStdout().Write(content)
			}
			return err
		},
	}
	generate.Flags().StringVarP(&output, "output", "o", "", "the file to replace, named *.yaml or *.json (default: print YAML)")
	generate.Flags().BoolVar(&watch, "watch", false, "keep running, wait for a driver, and rewrite the file whenever it is out of date")
	cmd := &cobra.Command{
		Use:   "cdi",
		Short: "Describe the GPUs for container engines that support CDI",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return usageError("name a command: generate") },
	}
	cmd.AddCommand(generate)
	return cmd
}

// inventorySource is a way to get the inventory, such as a new probe or the stored answer.
type inventorySource func(context.Context, gpu.Settings) (*gpu.Inventory, error)

func generateCDI(ctx context.Context, getInventory inventorySource) (*cdi.Spec, error) {
	settings, err := config.Load()
	if err != nil {
		return nil, err
	}
	inventory, err := getInventory(ctx, settings)
	if err != nil {
		return nil, err
	}
	return cdi.Generate(inventory, settings, cdi.Options{})
}

// keepCDICurrent rewrites the spec whenever it is out of date, until ctx ends. It logs a
// failure once, and not at every attempt.
func keepCDICurrent(ctx context.Context, path string) error {
	follower := gpu.Follower{Interval: time.Minute, UsesIndices: true}
	var lastFailure string
	for {
		spec, err := generateCDI(ctx, follower.Inventory)
		changed := false
		if err == nil {
			changed, err = spec.Write(path)
		}
		switch {
		case ctx.Err() != nil:
		case err == nil:
			lastFailure = ""
			if changed {
				log.L.Infof("wrote %s", path)
				for _, warning := range spec.Warnings() {
					log.L.Warn(warning)
				}
			}
		case err.Error() != lastFailure:
			lastFailure = err.Error()
			log.L.WithError(err).Warnf("cannot update %s, and will try again", path)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(watchInterval):
		}
	}
}
