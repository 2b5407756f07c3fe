package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/node/hostns"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// exitStatus ends the program with that status. The cause has been printed already.
type exitStatus int

func (exitStatus) Error() string { return "the host's nvshim has failed" }

// aboutTheHost marks a command whose answer is true only among the host's files and processes. In a pod,
// the command runs the host's own nvshim instead, or says that it cannot.
func aboutTheHost(cmd *cobra.Command) *cobra.Command {
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case os.Getenv("KUBERNETES_SERVICE_HOST") == "":
			return run(cmd, args)
		case hostns.IsOutside():
			return hostns.Do(runHostsProgram)
		// A pod with an OCI runtime is a host itself, and `explain --env` is about no container.
		case program.Find("runc") != "" || program.Find("crun") != "" || cmd.Flags().Changed("env"):
			return run(cmd, args)
		default:
			return problem.Causef("this pod cannot see its node, so the answer would be wrong").
				Remedyf("run this in the pod of nvshim-installer, or with kubectl debug node/NAME --profile=sysadmin")
		}
	}
	return cmd
}

// aboutTheGPUs is aboutTheHost for a command that also works in the device plugin's pod, and for its subcommands.
func aboutTheGPUs(cmd *cobra.Command) *cobra.Command {
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if os.Getenv("KUBERNETES_SERVICE_HOST") != "" && hostns.IsOutside() && hostns.CanEnter() {
			return hostns.Do(runHostsProgram)
		}
		return run(cmd, args)
	}
	for _, subcommand := range cmd.Commands() {
		aboutTheGPUs(subcommand)
	}
	return cmd
}

func runHostsProgram() error {
	path := program.Find("nvshim", filepath.Join(hostFolder(), "bin"))
	if path == "" {
		return problem.Causef("nvshim is not installed on this node").Remedyf("read the node's condition NvshimReady with kubectl describe node; a node without a GPU has none")
	}
	child := hostns.Command(path, os.Args[1:]...)
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	err := child.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return exitStatus(exit.ExitCode())
	}
	return err
}
