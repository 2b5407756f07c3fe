package main

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/doctor"
)

func doctorCommand() *cobra.Command {
	var where containerdFlags
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check everything from the kernel module to the pod policy",
		Long: `Check everything that a GPU container needs, and say how to fix what is wrong. It
probes as a container's start would, so it may load modules and create nodes.

The exit status is 3 if a check fails. A warning does not count.`,
		Example: "  sudo nvshim doctor\n  sudo nvshim doctor --json | jq '.findings[] | select(.status != \"ok\")'",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if os.Geteuid() != 0 {
				return errors.New("the checks need root: run this with sudo")
			}
			report := doctor.Examine(cmd.Context(), where.find)
			if err := show(cmd, report, tabulateReport); err != nil || !report.Failed() {
				return err
			}
			return errFinding
		},
	}
	where.define(cmd)
	addJSONFlag(cmd)
	return cmd
}

func tabulateReport(t *table, report doctor.Report) {
	for _, f := range report.Findings {
		t.row(string(f.Status), string(f.Check), f.Found)
		if f.Fix != "" {
			t.row("", "", "Fix: "+f.Fix)
		}
	}
}
