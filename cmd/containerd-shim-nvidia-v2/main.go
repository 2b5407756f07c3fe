// Command containerd-shim-nvidia-v2 is the io.containerd.nvidia.v2 runtime, and
// the hook of the containers that it gives GPUs. Through a link named nvshim-runc
// it is an OCI runtime.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containerd/errdefs"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/text"
	"nvshim/cmd/internal/version"
	"nvshim/gpu"
	"nvshim/internal/problem"
	"nvshim/shim"
)

func main() {
	if err := run(filepath.Base(os.Args[0]), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, text.Printable(err.Error()))
		os.Exit(1)
	}
}

func run(name string, args []string) error {
	if len(args) > 0 && args[0] == gpu.HookVerb {
		err := gpu.RunHook(args[1:], os.Stdin)
		if err != nil {
			shim.ReportHookFailure(text.Printable(err.Error()))
		}
		return err
	}
	switch name {
	case "nvshim-runc", "nvidia-container-runtime":
		runtimes, err := config.LoadRuntimes()
		return shim.Wrapper{Runtimes: runtimes, RuntimesErr: err, EditBundle: editBundle}.Exec(args)
	case "nvidia-container-cli", "nvidia-container-runtime-hook":
		return fmt.Errorf("this %s is only a placeholder: select the runtime io.containerd.nvidia.v2 (ctr run --runtime), or nvshim-runc (docker run --runtime)", name)
	}
	return shim.Runtime{
		Name:       "io.containerd.nvidia.v2",
		Version:    version.Version,
		Revision:   version.Revision,
		EditBundle: editBundle,
	}.Run(args)
}

func editBundle(ctx context.Context, dir string) (shim.Edited, error) {
	edited, err := gpu.Editor{LoadSettings: config.Load, HookLog: shim.LogFifo}.Prepare(ctx, dir)
	if err != nil && ctx.Err() == nil {
		// The message may quote the spec, and it ends up on somebody's terminal.
		printable := errors.New(text.Printable(err.Error()))
		if problem.IsInvalid(err) {
			printable = errdefs.ErrInvalidArgument.WithMessage(printable.Error())
		}
		return shim.Edited{}, printable
	}
	if err != nil || !edited.UsesDriver() {
		return shim.Edited{}, err
	}
	return shim.Edited{
		NoCheckpoint: problem.Causef("a GPU container cannot be checkpointed or restored, because CRIU does not save the GPU's state").
			Remedyf("have the application save its own"),
		ExecGroups: edited.Groups(),
		Revise:     edited.Revise,
	}, nil
}
