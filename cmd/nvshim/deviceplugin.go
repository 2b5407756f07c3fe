package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/pluginconfig"
	"nvshim/gpu/deviceplugin"
	"nvshim/gpu/probe"
)

func devicePluginCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "device-plugin",
		Short: "Offer the GPUs to kubelet",
		Long: `Offer the GPUs to kubelet as nvidia.com/gpu, until SIGTERM. The plugin waits for the
driver and for kubelet. Each flag can also be set as an environment variable, such as
MIG_STRATEGY for --mig-strategy. A flag overrides a variable, and a variable overrides
the config file. The plugin reloads that file when it changes, and on SIGHUP.`,
		Example: "  sudo nvshim device-plugin --mig-strategy mixed --exclude-devices 0",
		Args:    cobra.NoArgs,
	}
	flags := pluginconfig.Define(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		hangups := make(chan os.Signal, 1)
		signal.Notify(hangups, syscall.SIGHUP)
		defer signal.Stop(hangups)
		pluginConfig, err := flags.Config(os.Getenv)
		if err != nil {
			return err
		}
		pluginConfig.LoadSettings = config.Load
		if flags.HostSettings != "" {
			pluginConfig.LoadSettings = checkingHostSettings(flags.HostSettings)
		}
		return deviceplugin.RunWithUpdates(cmd.Context(), pluginConfig, flags.Watch(cmd.Context(), hangups))
	}
	cmd.AddCommand(readyCommand("plugin", pluginconfig.DefaultListen))
	return cmd
}

// readyCommand checks the program of the given name, which is the device plugin or the DRA driver.
func readyCommand(name, defaultAddress string) *cobra.Command {
	var address string
	cmd := &cobra.Command{
		Use:   "ready",
		Short: "Check that a running " + name + " is ready",
		Long: `Check that a running ` + name + ` is ready, and print the reason if it is not. This is the
pod's readiness probe, because kubelet cannot reach /healthz on the pod's loopback address.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			// The zero Transport uses no proxy.
			client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{}}
			response, err := client.Get("http://" + address + "/healthz")
			if err != nil {
				return fmt.Errorf("no %s answers: %w", name, err)
			}
			defer response.Body.Close()
			if response.StatusCode != http.StatusOK {
				reason, _ := io.ReadAll(io.LimitReader(response.Body, 4096))
				return errors.New(strings.TrimSpace(string(reason)))
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&address, "listen", defaultAddress, "the "+name+"'s address")
	return cmd
}

func watchCommand() *cobra.Command {
	return &cobra.Command{
		Use:    probe.WatchVerb + " NVML UUID=NODE...",
		Short:  "Watch GPUs for the device plugin",
		Hidden: true,
		Args:   cobra.MinimumNArgs(2),
		RunE:   func(_ *cobra.Command, args []string) error { return probe.Watch(args[0], args[1:]) },
	}
}
