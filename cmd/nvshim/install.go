package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/install"
	"nvshim/gpu"
	"nvshim/gpu/cdi"
	"nvshim/internal/problem"
)

const cdiUnit = "nvshim-cdi.service"

type containerdFlags struct {
	program, config string
}

func (f *containerdFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.program, "containerd", "", "the containerd program (default: the running one, else that of k3s or RKE2, else the one on PATH)")
	cmd.Flags().StringVar(&f.config, "config", "", "containerd's config file (default: the one that containerd is running with, else "+containerd.DefaultConfig+")")
}

func (f *containerdFlags) find() (containerd.Daemon, error) {
	return containerd.Find(f.program, f.config)
}

// changeFlags are the flags that install and uninstall share.
type changeFlags struct {
	containerdFlags
	dryRun, restart bool
}

func (f *changeFlags) define(cmd *cobra.Command) {
	f.containerdFlags.define(cmd)
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "show the diff, and change nothing")
	cmd.Flags().BoolVar(&f.restart, "restart", false, "restart containerd if its config has changed since it started; containers keep running")
	addJSONFlag(cmd)
}

func installCommand() *cobra.Command {
	var flags changeFlags
	var options install.Options
	var withCDI bool
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Register the nvidia handler with containerd",
		Long: `Register the nvidia handler with containerd, k3s or RKE2. Comments and all other
settings in the config are kept. containerd itself checks the new config before
anything is written. Running the command again changes nothing.`,
		Example: "  sudo nvshim install --dry-run\n  sudo nvshim install --default --restart\n  sudo nvshim install --cdi --old-names",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			options.Shim, err = gpu.FindShim()
			if err != nil {
				return err
			}
			// --cdi and --old-names also work without containerd, for Podman and CRI-O.
			daemon, err := flags.find()
			switch {
			case err == nil:
				options.Daemon = &daemon
			case !errors.Is(err, containerd.ErrNotFound) || (!withCDI && !options.OldNames):
				return err
			}
			if withCDI {
				options.CDI, err = cdiToInstall(cmd.Context())
				if err != nil {
					return err
				}
			}
			changes, err := install.Install(cmd.Context(), options)
			if err != nil {
				return err
			}
			return flags.apply(cmd, changes, func() {
				if withCDI && systemctl(cmd.Context(), "enable", "--now", cdiUnit) != nil {
					changes.Notes = append(changes.Notes, "The CDI file lasts until the next boot. To keep it current, run: systemctl enable --now "+cdiUnit)
				}
			})
		},
	}
	flags.define(cmd)
	cmd.Flags().BoolVar(&options.Default, "default", false, "make nvidia the default handler, for pods that have no RuntimeClass")
	cmd.Flags().BoolVar(&options.Replace, "replace", false, "replace an existing handler named nvidia")
	cmd.Flags().BoolVar(&withCDI, "cdi", false, "write "+install.CDIFile+", and enable the unit that keeps it current")
	cmd.Flags().BoolVar(&options.OldNames, "old-names", false, "link the names of NVIDIA's programs, which ctr and dockerd look for, to the shim")
	return cmd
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
installed, and containers keep running.`,
		Example: "  sudo nvshim uninstall --restart",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			onlyConfig, err := containerd.AbsoluteConfig(flags.config)
			if err != nil {
				return err
			}
			find := func(config string) (containerd.Daemon, error) { return containerd.Find(flags.program, config) }
			changes, err := install.Uninstall(cmd.Context(), onlyConfig, find)
			if err != nil {
				return err
			}
			// Stop the unit first, or it would write the CDI file again. Ignore a failure,
			// because the unit may not be installed.
			if changes.RemovesCDI() && !flags.dryRun {
				_ = systemctl(cmd.Context(), "disable", "--now", cdiUnit)
			}
			return flags.apply(cmd, changes, func() {})
		},
	}
	flags.define(cmd)
	return cmd
}

// outcome is the changes of install or uninstall, and whether they have taken effect.
type outcome struct {
	*install.ChangeSet
	Applied   bool `json:"applied"`
	Restarted bool `json:"restarted"`
}

// apply makes the changes and restarts containerd, as far as the flags ask, and prints the outcome.
func (f *changeFlags) apply(cmd *cobra.Command, changes *install.ChangeSet, afterApply func()) error {
	result := outcome{ChangeSet: changes, Applied: !f.dryRun}
	var restartErr error
	if !f.dryRun {
		if err := changes.Apply(); err != nil {
			return err
		}
		afterApply()
		if f.restart && changes.Restart != nil {
			restartErr = systemctl(cmd.Context(), changes.Restart[1:]...)
			result.Restarted = restartErr == nil
		}
	}
	return cmp.Or(show(cmd, result, tabulateOutcome), restartErr)
}

func systemctl(ctx context.Context, args ...string) error {
	if _, err := os.Stat("/run/systemd/system"); err != nil {
		return problem.Causef("cannot run systemctl, because systemd is not running").Remedyf("restart containerd with this host's init system")
	}
	output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("systemctl %s failed (%w): %s", strings.Join(args, " "), err, strings.Join(strings.Fields(string(output)), " "))
	}
	return nil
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
