package main

import (
	"cmp"
	"os"
	"time"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/node"
	"nvshim/cmd/internal/node/setup"
)

// hostFolderVariable tells every command in the installer's pod where the host has the programs.
const hostFolderVariable = "NVSHIM_HOST_FOLDER"

func hostFolder() string {
	return cmp.Or(os.Getenv(hostFolderVariable), setup.DefaultFolder)
}

func nodeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Manage a Kubernetes node, for the Helm chart",
		Long: `These are the commands that the Helm chart nvshim runs. They are a part of the chart,
and may change with it: use the chart's values instead.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return usageError("name a command") },
	}
	cmd.AddCommand(nodeRunCommand(), nodeRemoveAllCommand(), &cobra.Command{
		Use:   "serve FILE",
		Short: "Carry out one request of the installer, on the host",
		Args:  cobra.ExactArgs(1),
		RunE:  func(cmd *cobra.Command, args []string) error { return setup.Serve(cmd.Context(), args[0]) },
	}, &cobra.Command{
		Use:   "clean-up FOLDER",
		Short: "Delete the programs after a removal, once no container needs them",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := setup.CheckFolder(args[0]); err != nil {
				return err
			}
			return setup.CleanUp(cmd.Context(), args[0])
		},
	})
	return cmd
}

func nodeRunCommand() *cobra.Command {
	var c node.Config
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Be the installer of the node that runs this pod",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if c.Node == "" || c.Namespace == "" || c.PodUID == "" || (c.PluginConfigMap == "" && !c.DRA) {
				return usageError("--node, --namespace, --pod-uid, and --plugin-config-map or --dra are required")
			}
			c.Folder = hostFolder()
			if err := setup.CheckFolder(c.Folder); err != nil {
				return err
			}
			return node.Run(cmd.Context(), c)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&c.Node, "node", "", "the name of the Node")
	flags.StringVar(&c.Namespace, "namespace", "", "the chart's namespace")
	flags.StringVar(&c.PodUID, "pod-uid", "", "the UID of this pod")
	flags.StringVar(&c.Settings, "settings", "", "the text of the node's settings file")
	flags.BoolVar(&c.Default, "default", true, "make nvidia the default handler; if false, write a CDI file instead")
	flags.BoolVar(&c.DRA, "dra", false, "prepare the node for the DRA driver, and not for the device plugin")
	flags.BoolVar(&c.ReplaceToolkit, "replace-toolkit", false, "replace the handlers that run NVIDIA's runtime")
	flags.BoolVar(&c.DryRun, "dry-run", false, "log what would change, and install nothing")
	flags.StringVar(&c.ContainerdConfig, "containerd-config", "", "containerd's config file (default: the one that containerd is running with)")
	flags.DurationVar(&c.RestartTimeout, "restart-timeout", 2*time.Minute, "how long containerd may take to serve again")
	flags.StringVar(&c.PluginConfigMap, "plugin-config-map", "", "the ConfigMap with the device plugin's configs")
	flags.StringVar(&c.DefaultPluginConfig, "default-plugin-config", "", "the config of a node that has no label for one")
	flags.StringVar(&c.Listen, "listen", ":9436", "the address of /metrics and /healthz")
	return cmd
}

func nodeRemoveAllCommand() *cobra.Command {
	var namespace string
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "remove-all",
		Short: "Have the installers take the runtime off all nodes, unless pods need it",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if namespace == "" {
				return usageError("--namespace is required")
			}
			return node.RemoveFromCluster(cmd.Context(), namespace, timeout, cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&namespace, "namespace", "", "the chart's namespace")
	cmd.Flags().DurationVar(&timeout, "timeout", 4*time.Minute, "how long to wait for the nodes")
	return cmd
}
