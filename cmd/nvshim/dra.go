package main

import (
	"os"
	"syscall"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/pluginconfig"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

const draProgram = "nvshim-dra"

// draCommand leaves its flags and its help to the program that it executes.
func draCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:                "dra",
		Short:              "Offer the GPUs through Dynamic Resource Allocation",
		DisableFlagParsing: true,
		RunE: func(_ *cobra.Command, args []string) error {
			path := program.Find(draProgram, program.OwnFolder())
			if path == "" {
				return problem.Causef("%s was not found", draProgram).Remedyf("install it beside nvshim")
			}
			return syscall.Exec(path, append([]string{draProgram}, args...), os.Environ())
		},
	}
	cmd.AddCommand(readyCommand("DRA driver", pluginconfig.DefaultDRAListen))
	return cmd
}
