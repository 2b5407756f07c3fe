// Command containerd-shim-nvidia-v2 is the io.containerd.nvidia.v2 runtime, and
// the prestart hook of the containers that it gives GPUs.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/version"
	"nvshim/gpu"
	"nvshim/shim"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) > 0 && args[0] == gpu.HookVerb {
		return gpu.RunHook(args[1:], os.Stdin)
	}
	return shim.Runtime{
		Name:       "io.containerd.nvidia.v2",
		Version:    version.Version,
		Revision:   version.Revision,
		EditBundle: editBundle,
	}.Run(args)
}

func editBundle(ctx context.Context, dir string) (shim.Edited, error) {
	edited, err := gpu.Editor{LoadSettings: config.Load, HookLog: shim.LogFifo}.Edit(ctx, dir)
	if edited == nil {
		return shim.Edited{}, err
	}
	return shim.Edited{
		NoCheckpoint: errors.New("a GPU container cannot be checkpointed or restored, because CRIU does not save the GPU's state: have the application save its own"),
		ExecGroups:   edited.Groups(),
		Revise:       edited.Revise,
	}, nil
}
