package main

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/dependents"
	"nvshim/cmd/internal/install"
	"nvshim/cmd/internal/systemd"
	"nvshim/cmd/internal/text"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

type uninstallFlags struct {
	changeFlags
	force, check bool
}

func uninstallCommand() *cobra.Command {
	var flags uninstallFlags
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Undo what install did",
		Long: `Undo what install did. Each file is restored exactly. If somebody has edited a file
since, only the changes that install made to it are undone. The programs stay
installed, and containers keep running. With --docker or --config, only that
engine's set-up is undone.

While a running container needs something that would be removed, the command lists
those containers, changes nothing, and exits with status 3.`,
		Example: "  sudo nvshim uninstall --restart\n  sudo nvshim uninstall --check",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return flags.run(cmd) },
	}
	flags.define(cmd)
	cmd.Flags().BoolVar(&flags.docker, "docker", false, "undo only what install --docker did")
	cmd.Flags().BoolVar(&flags.force, "force", false, "go on although running containers need what is removed")
	cmd.Flags().BoolVar(&flags.check, "check", false, "change nothing, and only list the running containers that need the set-up or the programs")
	return cmd
}

func (f *uninstallFlags) run(cmd *cobra.Command) error {
	if err := f.refuseWithDocker(cmd, "containerd", "config"); err != nil {
		return err
	}
	if f.check && (f.force || f.restart || f.dryRun) {
		return usageError("--check changes nothing, and cannot be used with --force, --restart or --dry-run")
	}
	changes, daemons, err := f.plan(cmd.Context())
	if f.check {
		// A set-up that cannot be undone stays as it is, so only the programs matter then.
		return checkRemoval(cmd, cmp.Or(changes, &install.ChangeSet{}), daemons)
	}
	if err != nil {
		return err
	}

	result := outcome{ChangeSet: changes}
	result.Dependents, err = dependentsOf(cmd.Context(), changes, daemons)
	if f.force && err != nil {
		changes.Notes = append(changes.Notes, "Running containers may need what is removed: "+problem.Of(err).Cause+".")
	}
	if !f.force && (err != nil || len(result.Dependents) > 0) {
		result.Refused = true
		tabulate := tabulateDependents
		if f.dryRun {
			tabulate = tabulateOutcome
		}
		return cmp.Or(show(cmd, result, tabulate), refuse(cmd, result.Dependents, err, false))
	}
	// Stop the unit first, or it would write the CDI file again. Ignore a failure,
	// because the unit may not be installed.
	if changes.StopsCDIUnit() && !f.dryRun {
		_ = systemd.Control(cmd.Context(), "disable", "--now", install.CDIUnit)
	}
	return f.apply(cmd, result, func() {})
}

// plan returns the changes, and the daemons whose config they may edit.
func (f *uninstallFlags) plan(ctx context.Context) (changes *install.ChangeSet, daemons []containerd.Daemon, err error) {
	if f.docker {
		changes, err = install.UninstallDocker()
		return changes, nil, err
	}
	onlyConfig, err := containerd.AbsoluteConfig(f.config)
	if err != nil {
		return nil, nil, err
	}
	changes, err = install.Uninstall(ctx, onlyConfig, func(config string) (containerd.Daemon, error) {
		daemon, err := containerd.Find(f.program, config)
		if err == nil {
			daemons = append(daemons, daemon)
		}
		return daemon, err
	})
	return changes, daemons, err
}

// dependentsOf returns the running containers that need something which the changes remove.
// With an error, the list is incomplete.
func dependentsOf(ctx context.Context, changes *install.ChangeSet, daemons []containerd.Daemon) (all []dependents.Container, firstErr error) {
	add := func(found []dependents.Container, err error) {
		all, firstErr = dependents.Merge(all, found), cmp.Or(firstErr, err)
	}
	for _, daemon := range daemons {
		// A daemon needs a restart exactly if it is to lose our handlers.
		if slices.Contains(changes.Restart, daemon.Unit()) {
			add(dependents.OfHandlers(ctx, daemon))
		}
	}
	removed := changes.Removed()
	if removed.CDIFile {
		add(dependents.OfCDIFile())
	}
	if len(removed.Links) > 0 {
		add(dependents.OfLinks(removed.Links))
	}
	if len(removed.DockerRuntimes) > 0 {
		add(dependents.OfDockerRuntimes(removed.DockerRuntimes))
	}
	return all, firstErr
}

// checkRemoval tells whether the changes can be made and this program's folder emptied. The
// packages run it before they are removed.
func checkRemoval(cmd *cobra.Command, changes *install.ChangeSet, daemons []containerd.Daemon) error {
	ofSetUp, setUpErr := dependentsOf(cmd.Context(), changes, daemons)
	ofPrograms, err := dependents.OfPrograms(program.OwnFolder())
	if program.OwnFolder() == "" {
		err = errors.New("cannot find this program's folder")
	}
	err = cmp.Or(setUpErr, err)
	result := outcome{ChangeSet: &install.ChangeSet{Changes: []install.Change{}}, Dependents: dependents.Merge(ofSetUp, ofPrograms)}
	result.Refused = err != nil || len(result.Dependents) > 0
	if result.Refused {
		return cmp.Or(show(cmd, result, tabulateDependents), refuse(cmd, result.Dependents, err, true))
	}
	return show(cmd, result, func(t *table, _ outcome) { t.row("No running container needs the set-up or the programs.") })
}

// refuse prints why nothing was changed and what to do, and returns the error for that exit status.
func refuse(cmd *cobra.Command, needy []dependents.Container, unknown error, withPrograms bool) error {
	if unknown != nil {
		cmd.PrintErrln("nvshim:", text.Printable(unknown.Error()))
	}
	isPod := func(c dependents.Container) bool { return c.PodName != "" }
	switch {
	case slices.ContainsFunc(needy, isPod):
		cmd.PrintErrln("Nothing was changed. Drain the node, stop any other container in the list, and try again.")
		cmd.PrintErrln("If only pods that a drain leaves are listed, such as those of DaemonSets:")
		cmd.PrintErrln("  1. Run: nvshim uninstall --force --restart")
		cmd.PrintErrln("  2. Delete those pods, or reboot the node. They come back without this runtime.")
		if withPrograms {
			cmd.PrintErrln("  3. Remove the programs.")
		}
	case len(needy) > 0:
		cmd.PrintErrln("Nothing was changed. Stop those containers, and try again.")
	default:
		cmd.PrintErrln("Nothing was changed.")
	}
	if !withPrograms && !slices.ContainsFunc(needy, isPod) {
		cmd.PrintErrln("To go on regardless, pass --force.")
	}
	return errFinding
}

func tabulateDependents(t *table, o outcome) {
	if len(o.Dependents) == 0 {
		return
	}
	if o.Applied {
		t.row("These were running, and must be recreated:")
	} else {
		t.row("These are running, and need what would be removed:")
	}
	listBounded(t, o.Dependents, func(c dependents.Container) []string {
		row := []string{"  " + c.String()}
		switch {
		case c.NamesHandler && c.HasGPUs:
			return append(row, "names the handler, has GPUs")
		case c.NamesHandler:
			return append(row, "names the handler")
		case c.HasGPUs:
			return append(row, "has GPUs")
		default:
			return row
		}
	})
}
