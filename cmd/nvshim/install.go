package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/dependents"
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
	var settingsFile string
	options := install.Options{GenerateCDI: cdiToInstall}
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Set up containerd, Docker or a CDI engine for GPUs",
		Long: `Register the nvidia handler with containerd, including that of k3s, RKE2, MicroK8s
and k0s. With --docker, set up Docker instead. With only --cdi, write the CDI file
for Podman and nerdctl, and edit no engine's config.

Comments and all other settings in a config are kept. The engine itself checks the
new config before anything is written. Running the command again changes nothing.

--dry-run also lists the running pods that would lose GPUs under the pod policy.`,
		Example: "  sudo nvshim install --dry-run\n  sudo nvshim install --default --restart\n  sudo nvshim install --docker --restart\n  sudo nvshim install --cdi",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if err := flags.refuseWithDocker(cmd, "containerd", "replace-all", "edit-generated", "old-names", "settings"); err != nil {
				return err
			}
			loadSettings, err := settingsForDryRun(settingsFile, flags.dryRun)
			if err != nil {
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
			result := outcome{ChangeSet: changes}
			if flags.dryRun && options.Containerd != nil {
				result.findLosses(cmd.Context(), *options.Containerd, loadSettings)
			}
			return flags.apply(cmd, result, func() {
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
	cmd.Flags().StringVar(&settingsFile, "settings", "", "with --dry-run, judge the running pods by this settings file (default: this host's settings)")
	return cmd
}

// settingsForDryRun reads the file that --settings names at once, so that a mistake in it is an error.
func settingsForDryRun(path string, dryRun bool) (load func() (gpu.Settings, error), err error) {
	if path == "" {
		return config.Load, nil
	}
	if !dryRun {
		return nil, usageError("--settings needs --dry-run, because install writes no settings")
	}
	settings, err := config.LoadFile(path)
	return func() (gpu.Settings, error) { return settings, nil }, err
}

// chooseEngine puts the engine that the flags select into options. It may return notes for the user.
func (f *changeFlags) chooseEngine(cmd *cobra.Command, options *install.Options) (notes []string, err error) {
	if f.docker {
		path, err := containerd.AbsoluteConfig(f.config)
		if err != nil {
			return nil, err
		}
		daemon, err := docker.Find(path)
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

// outcome is the changes of install or uninstall, and whether they have taken effect.
type outcome struct {
	*install.ChangeSet
	Applied   bool `json:"applied"`
	Restarted bool `json:"restarted"`
	// Dependents are the running containers that need what uninstall removes. Refused is set if
	// they stop it, or if it cannot find them.
	Dependents []dependents.Container `json:"dependents,omitempty"`
	Refused    bool                   `json:"refused,omitempty"`
	// LosingGPUs is set by a dry run of install for containerd, unless it cannot tell.
	LosingGPUs *dependents.Losses `json:"losingGPUs,omitempty"`
}

func (o *outcome) findLosses(ctx context.Context, daemon containerd.Daemon, loadSettings func() (gpu.Settings, error)) {
	losses, err := dependents.LosingGPUs(ctx, daemon, loadSettings)
	if err != nil {
		o.Notes = append(o.Notes, "Cannot tell which running pods will lose GPUs under the pod policy: "+err.Error()+".")
		return
	}
	o.LosingGPUs = &losses
}

// apply makes the changes and restarts the engine, as far as the flags ask, and prints the outcome.
func (f *changeFlags) apply(cmd *cobra.Command, result outcome, afterApply func()) error {
	changes := result.ChangeSet
	result.Applied = !f.dryRun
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
	tabulateDependents(t, o)
	if o.LosingGPUs != nil {
		tabulateLosses(t, *o.LosingGPUs)
	}
	if o.Restarted {
		t.row("Ran: " + strings.Join(o.Restart, " "))
	} else if o.Applied && o.Restart != nil {
		t.row("To make it take effect, run: " + strings.Join(o.Restart, " "))
	}
}

func tabulateLosses(t *table, losses dependents.Losses) {
	if len(losses.Pods) == 0 {
		t.row("No running pod will lose GPUs under the pod policy.")
		return
	}
	t.row("These pods have GPUs that kubelet did not allocate to them, and will lose those when they are recreated:")
	listBounded(t, losses.Pods, func(pod dependents.Loss) []string {
		if pod.KeptByTrust {
			return []string{"  " + pod.String()}
		}
		return []string{"  " + pod.String(), "even if it is trusted; to learn why, run nvshim explain on it after the switch"}
	})
	if len(losses.TrustedPods) > 0 {
		t.row("This setting in " + config.Path + " lets them keep their GPUs, and take any other:")
		t.row("  trusted_pods = " + losses.TrustedPodsText())
		t.row("With the Helm chart, put it in the values instead:")
		t.row("  settings: {trusted_pods: " + losses.TrustedPodsText() + "}")
	}
}

// listBounded adds a row for each of the first items, and counts the rest.
func listBounded[T dependents.Container | dependents.Loss](t *table, items []T, cells func(T) []string) {
	const limit = 20
	for _, item := range items[:min(limit, len(items))] {
		t.row(cells(item)...)
	}
	if len(items) > limit {
		t.row(fmt.Sprintf("  and %d more, which --json lists", len(items)-limit))
	}
}
