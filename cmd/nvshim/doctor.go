package main

import (
	"os"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/doctor"
	"nvshim/internal/problem"
)

func doctorCommand() *cobra.Command {
	var flags containerdFlags
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check everything from the kernel module to the pod policy",
		Long: `Check everything that a GPU container needs, and say how to fix what is wrong.
This command probes the GPUs as the start of a container would, so it may load
kernel modules and create device nodes.

The exit status is 3 if a check fails. Warnings do not change the exit status.`,
		Example: "  sudo nvshim doctor\n  sudo nvshim doctor --json | jq '.findings[] | select(.status != \"ok\")'",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if os.Geteuid() != 0 {
				return problem.Causef("the checks need root").Remedyf("run this with sudo")
			}
			report := doctor.Examine(cmd.Context(), flags.find)
			err := show(cmd, report, tabulateReport)
			if err != nil || !report.Failed() {
				return err
			}
			return errFinding
		},
	}
	flags.define(cmd)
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
