package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/text"
	"nvshim/gpu/deviceplugin"
	"nvshim/internal/problem"
)

// releaseTimeout is long enough for a probe that is already running and the one that follows it.
const releaseTimeout = 3 * time.Minute

type outages struct {
	Unhealthy []deviceplugin.Outage `json:"unhealthy"`
}

func healthCommand() *cobra.Command {
	var file string
	cmd := &cobra.Command{
		Use:   "health",
		Short: "List the GPUs that the device plugin keeps out of service",
		Long: `List the GPUs and MIG devices that the device plugin keeps out of service, and why.
Run it on the node or in the plugin's pod. The exit status is 3 if any device is out.`,
		Example: "  nvshim health\n  sudo nvshim health clear 0",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			unhealthy, err := readOutages(file)
			if err != nil {
				return err
			}
			if err := show(cmd, outages{Unhealthy: unhealthy}, tabulateOutages); err != nil || len(unhealthy) == 0 {
				return err
			}
			return errFinding
		},
	}
	cmd.PersistentFlags().StringVar(&file, "health-file", cmp.Or(os.Getenv("HEALTH_FILE"), deviceplugin.DefaultHealthFile), "the file given to the device plugin with this flag")
	addJSONFlag(cmd)
	cmd.AddCommand(&cobra.Command{
		Use:   "clear DEVICE",
		Short: "Return a GPU or MIG device to service",
		Long: `Return a GPU or MIG device to service, without a reset and without waiting. Name the
device by the index, UUID or bus id that "nvshim health" shows. The plugin probes it at
once. A device that fails the probe stays out, and the exit status is then 3. This
command needs root.`,
		Example: "  sudo nvshim health clear 0\n  kubectl exec --namespace kube-system PLUGIN_POD -- nvshim health clear 0",
		Args:    cobra.ExactArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return clearOutage(cmd, file, args[0]) },
	})
	return cmd
}

// readOutages refuses a path that no plugin has used. A missing file reads as having no
// faults, so a mistyped path would otherwise make every GPU look healthy.
func readOutages(file string) ([]deviceplugin.Outage, error) {
	if file != deviceplugin.DefaultHealthFile && !deviceplugin.HasUsed(file) {
		return nil, problem.Causef("no device plugin has used %s", file).Remedyf("give the value of the plugin's --health-file")
	}
	return deviceplugin.Outages(file)
}

func tabulateOutages(t *table, report outages) {
	if len(report.Unhealthy) == 0 {
		t.row("The device plugin keeps no GPU out of service.")
		return
	}
	t.row("INDEX", "UUID", "BUS ID", "SINCE", "RETURNS AFTER", "REASON")
	for _, o := range report.Unhealthy {
		until := "a passed probe"
		if o.NeedsReset {
			until = "a reset"
		}
		t.row(o.Index, o.UUID, cmp.Or(o.BusID, unknown), o.Since.Format(time.RFC3339), until, o.Reason)
	}
}

func clearOutage(cmd *cobra.Command, file, id string) error {
	unhealthy, err := readOutages(file)
	if err != nil {
		return err
	}
	named := slices.DeleteFunc(slices.Clone(unhealthy), func(o deviceplugin.Outage) bool { return !o.IsNamed(id) })
	if len(named) == 0 {
		return problem.Causef("no device named %.80q is out of service", id).Remedyf(`"nvshim health" lists those that are`)
	}
	if len(named) > 1 {
		return problem.Causef("%.80q matches %d devices that are out of service", id, len(named)).
			Remedyf(`name one by the UUID that "nvshim health" shows`)
	}

	ctx, cancel := context.WithTimeout(cmd.Context(), releaseTimeout)
	defer cancel()
	probed, err := deviceplugin.Release(ctx, file, named[0])
	// A MIG device stays out while its whole GPU is. The index "0:1" belongs to the GPU "0".
	parent := slices.IndexFunc(unhealthy, func(o deviceplugin.Outage) bool {
		return o.BusID == named[0].BusID && strings.HasPrefix(named[0].Index, o.Index+":")
	})
	outcome := "is no longer kept out."
	switch {
	case errors.Is(err, deviceplugin.ErrStillFaulty):
		outcome, err = `has failed a probe and stays out. "nvshim doctor" says what is wrong with it.`, errFinding
	case err != nil:
		return err
	case parent >= 0:
		outcome, err = fmt.Sprintf("has no fault of its own now, but its GPU is still out (%s).", text.Printable(unhealthy[parent].Reason)), errFinding
	case !probed:
		outcome = "is no longer marked unhealthy. The next device plugin to start will probe it."
	}
	_, printErr := fmt.Fprintln(cmd.OutOrStdout(), text.Printable(named[0].UUID), outcome)
	return cmp.Or(printErr, err)
}
