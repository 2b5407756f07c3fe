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
	"github.com/containerd/log"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/text"
	"nvshim/cmd/internal/toolkit"
	"nvshim/cmd/internal/version"
	"nvshim/gpu"
	"nvshim/internal/problem"
	"nvshim/internal/program"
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
	case "nvshim-runc", toolkit.Runtime:
		runtimes, err := config.LoadRuntimes()
		return shim.Wrapper{Runtimes: runtimes, RuntimesErr: err, EditBundle: editBundle}.Exec(args)
	case "nvshim-runc-docker":
		runtimes, err := config.LoadRuntimes()
		return shim.Wrapper{Runtimes: runtimes, RuntimesErr: err, EditBundle: editBundleWithGPUsFlag}.Exec(args)
	case toolkit.CDIHook:
		return fmt.Errorf("this %s is only a placeholder, and cannot serve a CDI file of NVIDIA's toolkit: remove that file, and run nvshim install --cdi", name)
	case toolkit.CLI, toolkit.Hook:
		return fmt.Errorf("this %s is only a placeholder: select the runtime io.containerd.nvidia.v2 (ctr run --runtime), or nvshim-runc (docker run --runtime)", name)
	}
	return shim.Runtime{
		Name:         "io.containerd.nvidia.v2",
		Version:      version.Version,
		Revision:     version.Revision,
		EditBundle:   editBundle,
		ChooseBinary: skipToolkit,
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

// editBundleWithGPUsFlag is for Docker's default runtime, which must not give GPUs to a container
// only because its image names some.
func editBundleWithGPUsFlag(ctx context.Context, dir string) (shim.Edited, error) {
	hasHook, err := gpu.HasToolkitHook(dir)
	if err != nil || !hasHook {
		return shim.Edited{}, err
	}
	return editBundle(ctx, dir)
}

// skipToolkit replaces NVIDIA's runtime by the one that it would wrap. NVIDIA's runtime would add
// GPUs to the edited spec, whatever the pod policy has decided. It gets into our handler when
// NVIDIA's tools write theirs again, because containerd merges the two.
func skipToolkit(ctx context.Context, name string) (string, error) {
	if !toolkit.IsRuntime(name) {
		return name, nil
	}
	runtimes, err := config.LoadRuntimes()
	if err != nil {
		return "", err
	}
	for _, runtime := range runtimes {
		if path := program.Find(runtime); path != "" && !toolkit.IsRuntime(path) {
			log.G(ctx).Warn(problem.Causef("BinaryName is NVIDIA's runtime, which has no pod policy, so %s runs instead", path).Remedyf("run nvshim doctor"))
			return path, nil
		}
	}
	return "", problem.Causef("BinaryName is NVIDIA's runtime, which has no pod policy").Remedyf("install runc, and run nvshim install --replace")
}
