// Command nvshim has the commands that an operator runs, and everything that needs NVML:
// the probe, the device plugin and the hook that limits GPU memory.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/text"
	"nvshim/cmd/internal/version"
	"nvshim/gpu/probe"
)

// The exit statuses.
const (
	exitFailure = 1
	exitUsage   = 2
	exitFinding = 3
)

// errFinding means that the command worked, and has already printed a problem that it found.
var errFinding = errors.New("finding")

// usageError is a mistake on the command line.
type usageError string

func (e usageError) Error() string { return string(e) }

func main() {
	os.Exit(run())
}

func run() int {
	// An error from before the command has started is cobra's, and is about the command line.
	started, stop := false, func() {}
	root := &cobra.Command{
		Use:   "nvshim",
		Short: "Set up and inspect the io.containerd.nvidia.v2 runtime",
		Long: `Set up and inspect the io.containerd.nvidia.v2 runtime.

The exit status is 0 on success, 1 on failure, 2 for a mistake on the command
line, and 3 if the command worked and found a problem.`,
		Version:       fmt.Sprintf("%s (revision %s)", version.Version, version.Revision),
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRun: func(cmd *cobra.Command, _ []string) {
			started = true
			if !isChild(cmd) {
				// A probe runs in its own process group, which Ctrl-C does not reach. Cancel
				// the context instead, which ends the probe.
				var ctx context.Context
				ctx, stop = signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
				cmd.SetContext(ctx)
			}
		},
	}
	root.AddCommand(installCommand(), uninstallCommand(), aboutTheHost(doctorCommand()), aboutTheGPUs(listCommand()), probeCommand(),
		aboutTheHost(psCommand()), aboutTheHost(explainCommand()), cdiCommand(), devicePluginCommand(), draCommand(), nodeCommand(),
		aboutTheGPUs(healthCommand()), limitCommand(), watchCommand())
	cmd, err := root.ExecuteC()
	stop()

	_, isUsageError := errors.AsType[usageError](err)
	status, hasStatus := errors.AsType[exitStatus](err)
	switch {
	case err == nil:
		return 0
	case hasStatus:
		return int(status)
	case errors.Is(err, errFinding):
		return exitFinding
	case isUsageError || !started:
		fmt.Fprintf(os.Stderr, "nvshim: %s\nRun \"%s --help\" for usage.\n", strings.TrimSpace(err.Error()), cmd.CommandPath())
		return exitUsage
	default:
		fmt.Fprintln(os.Stderr, "nvshim:", text.Printable(err.Error()))
		return exitFailure
	}
}

// isChild reports whether the command loads NVML on behalf of a parent process. A call into
// NVML cannot be canceled, so such a process must let signals kill it.
func isChild(cmd *cobra.Command) bool {
	return cmd.Hidden || cmd.Flags().Changed(probe.WorkerFlag)
}
