package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/install"
	"nvshim/gpu"
	"nvshim/gpu/cdi"
)

const cdiUnit = "nvshim-cdi.service"

type containerdFlags struct {
	program, config string
}

func (f *containerdFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.program, "containerd", "", "the containerd program (default: the running one, that of k3s or RKE2, or the one on PATH)")
	cmd.Flags().StringVar(&f.config, "config", "", "its config file (default: the one that it runs with, or "+containerd.DefaultConfig+")")
}

func (f *containerdFlags) find() (containerd.Daemon, error) {
	return containerd.Find(f.program, f.config)
}

// planFlags are those that install and uninstall share.
type planFlags struct {
	containerdFlags
	dryRun, restart bool
}

func (f *planFlags) define(cmd *cobra.Command) {
	f.containerdFlags.define(cmd)
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "show the diff, and change nothing")
	cmd.Flags().BoolVar(&f.restart, "restart", false, "restart containerd if its config is newer than it; containers keep running")
	addJSONFlag(cmd)
}

func installCommand() *cobra.Command {
	var flags planFlags
	var options install.Options
	var withCDI bool
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Register the nvidia handler with containerd",
		Long: `Register the nvidia handler with containerd, k3s or RKE2. Comments and all other
settings stay. containerd itself checks the new config before anything is written.
A second run changes nothing.`,
		Example: "  sudo nvshim install --dry-run\n  sudo nvshim install --default --restart\n  sudo nvshim install --cdi --old-names",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if options.Shim, err = gpu.FindShim(); err != nil {
				return err
			}
			// Podman and CRI-O have use for the rest.
			switch daemon, err := flags.find(); {
			case err == nil:
				options.Daemon = &daemon
			case !errors.Is(err, containerd.ErrNotFound) || (!withCDI && !options.OldNames):
				return err
			}
			if withCDI {
				if options.CDI, err = cdiToInstall(cmd.Context()); err != nil {
					return err
				}
			}
			plan, err := install.Install(cmd.Context(), options)
			if err != nil {
				return err
			}
			return flags.carryOut(cmd, plan, func() {
				if withCDI && systemctl(cmd.Context(), "enable", "--now", cdiUnit) != nil {
					plan.Notes = append(plan.Notes, "The CDI file lasts until the next boot. To keep it current, run: systemctl enable --now "+cdiUnit)
				}
			})
		},
	}
	flags.define(cmd)
	cmd.Flags().BoolVar(&options.Default, "default", false, "make it the runtime of pods that name none")
	cmd.Flags().BoolVar(&options.Replace, "replace", false, "replace an existing handler named nvidia")
	cmd.Flags().BoolVar(&withCDI, "cdi", false, "write "+install.CDIFile+", and enable the unit that keeps it current")
	cmd.Flags().BoolVar(&options.OldNames, "old-names", false, "link the names of NVIDIA's programs, which ctr and dockerd look for, to the shim")
	return cmd
}

func cdiToInstall(ctx context.Context) (string, error) {
	for _, file := range cdi.Installed() {
		if file.Path != install.CDIFile {
			return "", fmt.Errorf("%s describes %s already: remove it, and disable nvidia-cdi-refresh if that wrote it", file.Path, cdi.Kind)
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
	var flags planFlags
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Take back what install did",
		Long: `Take back what install did. A file gets its original bytes again, or loses only our
part if it has been edited since. The programs stay, and running containers too.`,
		Example: "  sudo nvshim uninstall --restart",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			only, err := filepath.Abs(flags.config)
			if err != nil || flags.config == "" {
				only = ""
			}
			plan, err := install.Uninstall(cmd.Context(), only, func(config string) (containerd.Daemon, error) { return containerd.Find(flags.program, config) })
			if err != nil {
				return err
			}
			// It would write the file again. It need not exist.
			if plan.EndsCDI() && !flags.dryRun {
				_ = systemctl(cmd.Context(), "disable", "--now", cdiUnit)
			}
			return flags.carryOut(cmd, plan, func() {})
		},
	}
	flags.define(cmd)
	return cmd
}

// outcome is a plan, and how far it was carried out.
type outcome struct {
	*install.Plan
	Applied   bool `json:"applied"`
	Restarted bool `json:"restarted"`
}

func (f *planFlags) carryOut(cmd *cobra.Command, plan *install.Plan, afterApply func()) error {
	result := outcome{Plan: plan, Applied: !f.dryRun}
	var restartErr error
	if !f.dryRun {
		if err := plan.Apply(); err != nil {
			return err
		}
		afterApply()
		if f.restart && plan.Restart != nil {
			restartErr = systemctl(cmd.Context(), plan.Restart[1:]...)
			result.Restarted = restartErr == nil
		}
	}
	return cmp.Or(show(cmd, result, tabulateOutcome), restartErr)
}

func systemctl(ctx context.Context, args ...string) error {
	if _, err := os.Stat("/run/systemd/system"); err != nil {
		return errors.New("cannot run systemctl, because systemd is not running: restart containerd in this host's own way")
	}
	if output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput(); err != nil {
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
