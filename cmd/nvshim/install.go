package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/docker"
	"nvshim/cmd/internal/install"
	"nvshim/cmd/internal/systemd"
	"nvshim/cmd/internal/text"
	"nvshim/gpu"
	"nvshim/gpu/cdi"
	"nvshim/internal/problem"
)

type containerdFlags struct {
	program, config string
}

func (f *containerdFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.program, "containerd", "", "the containerd program (default: the one that serves kubelet, else the one on PATH)")
	cmd.Flags().StringVar(&f.config, "config", "", "containerd's config file (default: the one that containerd is running with, else "+containerd.DefaultConfig+")")
}

func (f *containerdFlags) find() (containerd.Daemon, error) {
	return containerd.Find(f.program, f.config)
}

// changeFlags are the flags that install and uninstall share.
type changeFlags struct {
	containerdFlags
	dryRun, restart, docker bool
}

func (f *changeFlags) define(cmd *cobra.Command) {
	f.containerdFlags.define(cmd)
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "show the diff, and change nothing")
	cmd.Flags().BoolVar(&f.restart, "restart", false, "restart the engine if its config has changed since it started; containerd's containers keep running, and Docker's only with live-restore")
	addJSONFlag(cmd)
}

// refuseWithDocker fails if --docker comes with one of the named flags, which concern containerd.
func (f *changeFlags) refuseWithDocker(cmd *cobra.Command, names ...string) error {
	for _, name := range names {
		if f.docker && cmd.Flags().Changed(name) {
			return usageError("--" + name + " is for containerd, and cannot be used with --docker: run one command for each engine")
		}
	}
	return nil
}

func installCommand() *cobra.Command {
	var flags changeFlags
	options := install.Options{GenerateCDI: cdiToInstall}
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Set up containerd, Docker or a CDI engine for GPUs",
		Long: `Register the nvidia handler with containerd, including that of k3s, RKE2, MicroK8s
and k0s. With --docker, set up Docker instead. With only --cdi, write the CDI file
for Podman and nerdctl, and edit no engine's config.

Comments and all other settings in a config are kept. The engine itself checks the
new config before anything is written. Running the command again changes nothing.`,
		Example: "  sudo nvshim install --dry-run\n  sudo nvshim install --default --restart\n  sudo nvshim install --docker --restart\n  sudo nvshim install --cdi",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if err := flags.refuseWithDocker(cmd, "containerd", "replace-all", "edit-generated", "old-names"); err != nil {
				return err
			}
			options.Shim, err = gpu.FindShim()
			if err != nil {
				return err
			}
			notes, err := flags.chooseEngine(cmd, &options)
			if err != nil {
				return err
			}
			changes, err := install.Install(cmd.Context(), options)
			if refusal, ok := errors.AsType[install.Refusal](err); ok {
				for _, line := range refusal.Lines {
					cmd.PrintErrln(text.Printable(line))
				}
			}
			if err != nil {
				return err
			}
			changes.Notes = append(changes.Notes, notes...)
			return flags.apply(cmd, changes, func() {
				if changes.WritesCDI() && systemd.Control(cmd.Context(), "enable", "--now", install.CDIUnit) != nil {
					changes.Notes = append(changes.Notes, "The CDI file lasts until the next boot. To keep it current, run: systemctl enable --now "+install.CDIUnit)
				}
			})
		},
	}
	flags.define(cmd)
	cmd.Flags().BoolVar(&flags.docker, "docker", false, "set up Docker and not containerd; --config then names daemon.json")
	cmd.Flags().BoolVar(&options.Default, "default", false, "make nvidia the default, for the pods or containers that name no runtime")
	cmd.Flags().BoolVar(&options.Replace, "replace", false, "replace an existing handler or runtime named nvidia")
	cmd.Flags().BoolVar(&options.ReplaceAll, "replace-all", false, "like --replace, and also replace each other handler that runs NVIDIA's runtime")
	cmd.Flags().BoolVar(&options.EditGenerated, "edit-generated", false, "edit containerd's config even if the host will overwrite it, as EKS does at boot")
	cmd.Flags().BoolVar(&options.CDI, "cdi", false, "write "+install.CDIFile+", and enable the unit that keeps it current")
	cmd.Flags().BoolVar(&options.OldNames, "old-names", false, "link the names of NVIDIA's programs, which older releases of ctr and nerdctl look for, to the shim")
	return cmd
}

// chooseEngine puts the engine that the flags select into options. It may return notes for the user.
func (f *changeFlags) chooseEngine(cmd *cobra.Command, options *install.Options) (notes []string, err error) {
	if f.docker {
		config, err := containerd.AbsoluteConfig(f.config)
		if err != nil {
			return nil, err
		}
		daemon, err := docker.Find(config)
		options.Docker = &daemon
		return nil, err
	}

	daemon, err := f.find()
	containerdOnly := []string{"default", "replace", "replace-all", "edit-generated", "old-names", "containerd", "config"}
	switch {
	case options.CDI && !slices.ContainsFunc(containerdOnly, cmd.Flags().Changed):
		if err == nil {
			notes = []string{"--cdi leaves containerd's config alone. To register the handler for Kubernetes, run: nvshim install"}
		}
		return notes, nil
	case errors.Is(err, containerd.ErrNotFound) && (options.CDI || options.OldNames):
		return nil, nil
	default:
		options.Containerd = &daemon
		return nil, err
	}
}

func cdiToInstall(ctx context.Context) (string, error) {
	for _, file := range cdi.Installed() {
		if file.Path != install.CDIFile {
			return "", problem.Causef("%s describes %s already", file.Path, cdi.Kind).
				Remedyf("remove that file, and disable nvidia-cdi-refresh if that service wrote it")
		}
	}
	spec, err := generateCDI(ctx, gpu.Probe)
	if err != nil {
		return "", err
	}
	content, err := spec.Encode(install.CDIFile)
	return string(content), err
}

func uninstallCommand() *cobra.Command {
	var flags changeFlags
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Undo what install did",
		Long: `Undo what install did. Each file is restored exactly. If somebody has edited a file
since, only the changes that install made to it are undone. The programs stay
installed, and containers keep running. With --docker or --config, only that
engine's set-up is undone.`,
		Example: "  sudo nvshim uninstall --restart",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			changes, err := flags.planUninstall(cmd)
			if err != nil {
				return err
			}
			// Stop the unit first, or it would write the CDI file again. Ignore a failure,
			// because the unit may not be installed.
			if changes.StopsCDIUnit() && !flags.dryRun {
				_ = systemd.Control(cmd.Context(), "disable", "--now", install.CDIUnit)
			}
			return flags.apply(cmd, changes, func() {})
		},
	}
	flags.define(cmd)
	cmd.Flags().BoolVar(&flags.docker, "docker", false, "undo only what install --docker did")
	return cmd
}

func (f *changeFlags) planUninstall(cmd *cobra.Command) (*install.ChangeSet, error) {
	if err := f.refuseWithDocker(cmd, "containerd", "config"); err != nil {
		return nil, err
	}
	if f.docker {
		return install.UninstallDocker()
	}
	onlyConfig, err := containerd.AbsoluteConfig(f.config)
	if err != nil {
		return nil, err
	}
	return install.Uninstall(cmd.Context(), onlyConfig, func(config string) (containerd.Daemon, error) { return containerd.Find(f.program, config) })
}

// outcome is the changes of install or uninstall, and whether they have taken effect.
type outcome struct {
	*install.ChangeSet
	Applied   bool `json:"applied"`
	Restarted bool `json:"restarted"`
}

// apply makes the changes and restarts the engine, as far as the flags ask, and prints the outcome.
func (f *changeFlags) apply(cmd *cobra.Command, changes *install.ChangeSet, afterApply func()) error {
	result := outcome{ChangeSet: changes, Applied: !f.dryRun}
	var restartErr error
	if !f.dryRun {
		if err := changes.Apply(); err != nil {
			return err
		}
		afterApply()
		if f.restart && changes.Restart != nil {
			restartErr = systemd.Control(cmd.Context(), changes.Restart[1:]...)
			result.Restarted = restartErr == nil
		}
	}
	return cmp.Or(show(cmd, result, tabulateOutcome), restartErr, changes.Unfinished())
}

func tabulateOutcome(t *table, o outcome) {
	done := map[string]string{"create": "Created", "edit": "Edited", "remove": "Removed", "link": "Linked"}
	for _, change := range o.Changes {
		switch {
		case o.Applied:
			t.row(done[change.Action] + " " + change.Path)
		case change.Diff == "":
			t.row("Would " + change.Action + " " + change.Path)
		default:
			for line := range strings.Lines(change.Diff) {
				t.row(strings.ReplaceAll(strings.TrimRight(line, "\r\n"), "\t", "    "))
			}
		}
	}
	if len(o.Changes) == 0 {
		t.row("Nothing to change.")
	}
	for _, note := range o.Notes {
		t.row(note)
	}
	if o.Restarted {
		t.row("Ran: " + strings.Join(o.Restart, " "))
	} else if o.Applied && o.Restart != nil {
		t.row("To make it take effect, run: " + strings.Join(o.Restart, " "))
	}
}
