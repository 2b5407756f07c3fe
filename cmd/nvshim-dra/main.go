// Command nvshim-dra is the DRA driver, which `nvshim dra` executes. It is a program of its own because
// it links client-go, whose start-up would slow every probe and hook of nvshim.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/draserver"
	"nvshim/cmd/internal/pluginconfig"
	"nvshim/cmd/internal/text"
	"nvshim/cmd/internal/version"
	"nvshim/gpu"
	"nvshim/gpu/deviceplugin"
)

// The exit statuses are those of nvshim.
const (
	exitFailure = 1
	exitUsage   = 2
)

func main() {
	os.Exit(run())
}

func run() int {
	cmd := &cobra.Command{
		Use:   "nvshim-dra",
		Short: "Offer the GPUs through Dynamic Resource Allocation",
		Long: `Offer the GPUs through Dynamic Resource Allocation as gpu.nvidia.com, until SIGTERM. The
driver waits for the GPUs' driver and for the API server. Each flag can also be set as an
environment variable, such as NODE_NAME for --node-name. "nvshim dra ready" checks a running driver.`,
		Example:       "  sudo KUBECONFIG=/etc/nvshim.kubeconfig nvshim dra --node-name gpu-1 --sharing",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "nvshim dra"},
		Version:       fmt.Sprintf("%s (revision %s)", version.Version, version.Revision),
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	flags := pluginconfig.DefineDRA(cmd.Flags())
	kubeconfig := cmd.Flags().String("kubeconfig", "", "the file with which to reach the API server, in place of KUBECONFIG or the pod's token")
	started := false
	cmd.RunE = func(*cobra.Command, []string) error {
		dra, err := flags.Config(os.Getenv)
		if err != nil {
			return err
		}
		started = true
		return serve(dra, *kubeconfig)
	}
	switch err := cmd.Execute(); {
	case err == nil:
		return 0
	case !started:
		fmt.Fprintf(os.Stderr, "nvshim: %s\nRun \"nvshim dra --help\" for usage.\n", text.Printable(err.Error()))
		return exitUsage
	default:
		fmt.Fprintln(os.Stderr, "nvshim:", text.Printable(err.Error()))
		return exitFailure
	}
}

func serve(dra pluginconfig.DRA, kubeconfig string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	dra.Node.LoadSettings = config.Load
	if dra.HostSettings != "" {
		dra.Node.LoadSettings = func() (gpu.Settings, error) { return settingsInPod(dra.HostSettings) }
	}
	node, err := deviceplugin.OpenDRA(dra.Node, dra.Options)
	if err != nil {
		return err
	}
	defer node.Close()
	return draserver.Run(ctx, draserver.Config{NodeName: dra.NodeName, Kubeconfig: kubeconfig, KubeletRoot: dra.KubeletRoot, Sharing: dra.Options.Sharing}, node)
}

// settingsInPod takes from the host's settings what containers may have. The paths in that file are the
// host's, so the pod's own probe does without them.
func settingsInPod(hostSettings string) (gpu.Settings, error) {
	onHost, err := config.LoadFile(hostSettings)
	if err != nil {
		return gpu.Settings{}, fmt.Errorf("cannot use the node's settings: %w", err)
	}
	return gpu.Settings{ProbeTimeout: onHost.ProbeTimeout, Grant: onHost.Grant, Edits: onHost.Edits}, nil
}
