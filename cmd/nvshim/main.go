// Command nvshim is all that a person types, and all that needs NVML.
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

// errFinding means that the command did its work, and has printed bad news.
var errFinding = errors.New("finding")

// usageError is a mistake on the command line.
type usageError string

func (e usageError) Error() string { return string(e) }

func main() {
	os.Exit(run())
}

func run() int {
	// cobra's errors about the command line come before any command starts.
	started, stop := false, func() {}
	root := &cobra.Command{
		Use:   "nvshim",
		Short: "Set up and inspect the io.containerd.nvidia.v2 runtime",
		Long: `Set up and inspect the io.containerd.nvidia.v2 runtime.

Exit status: 0 success, 1 failure, 2 bad command line, 3 the command worked and
found a problem.`,
		Version:       fmt.Sprintf("%s (revision %s)", version.Version, version.Revision),
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRun: func(cmd *cobra.Command, _ []string) {
			started = true
			if !isChild(cmd) {
				// A probe has its own process group, so Ctrl-C has to be passed on.
				var ctx context.Context
				ctx, stop = signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
				cmd.SetContext(ctx)
			}
		},
	}
	root.AddCommand(installCommand(), uninstallCommand(), doctorCommand(), listCommand(), probeCommand(), psCommand(), explainCommand(),
		cdiCommand(), devicePluginCommand(), healthCommand(), limitCommand(), watchCommand())
	cmd, err := root.ExecuteC()
	stop()

	_, misused := errors.AsType[usageError](err)
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errFinding):
		return exitFinding
	case misused || !started:
		fmt.Fprintf(os.Stderr, "nvshim: %s\nRun \"%s --help\" for usage.\n", strings.TrimSpace(err.Error()), cmd.CommandPath())
		return exitUsage
	default:
		fmt.Fprintln(os.Stderr, "nvshim:", text.Printable(err.Error()))
		return exitFailure
	}
}

// isChild reports whether the command is one that loads NVML for a parent. NVML
// heeds no context, so signals have to end such a process outright.
func isChild(cmd *cobra.Command) bool {
	return cmd.Hidden || cmd.Flags().Changed(probe.WorkerFlag)
}
