package main

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/bundles"
	"nvshim/cmd/internal/config"
	"nvshim/gpu"
)

func explainCommand() *cobra.Command {
	var env []string
	var rootfs string
	cmd := &cobra.Command{
		Use:   "explain {CONTAINER | NAMESPACE/POD[/CONTAINER] | BUNDLE | --env KEY=VALUE...}",
		Short: "Show what a container got or would get, and why",
		Long: `Show what a container got or would get: its GPUs, nodes, mounts and links, which
libcuda it uses, and what was denied or left out. CONTAINER is an id or the start
of one. BUNDLE is a path with a slash in it. The command may probe the GPUs, and
changes nothing else.

The exit status is 3 if such a container would be refused.`,
		Example: `  sudo nvshim explain 3f2a9c
  sudo nvshim explain default/trainer
  sudo nvshim explain ./bundle
  nvshim explain --env NVIDIA_VISIBLE_DEVICES=0 --env 'NVIDIA_REQUIRE_CUDA=cuda>=12.8'`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if (len(args) == 1) == (len(env) > 0) || (len(args) == 1 && rootfs != "") {
				return usageError("name a container or a bundle, or else give --env")
			}
			explanation, err := explain(cmd, args, env, rootfs)
			if err != nil {
				return err
			}
			if err := show(cmd, explanation, tabulateExplanation); err != nil || explanation.Refusal == "" {
				return err
			}
			return errFinding
		},
	}
	cmd.Flags().StringArrayVarP(&env, "env", "e", nil, "a variable of the container, as KEY=VALUE")
	cmd.Flags().StringVar(&rootfs, "rootfs", "", "with --env, the folder that holds the image")
	addJSONFlag(cmd)
	return cmd
}

func explain(cmd *cobra.Command, args, env []string, rootfs string) (gpu.Explanation, error) {
	settings, err := config.Load()
	if err != nil {
		return gpu.Explanation{}, err
	}
	if len(args) == 1 {
		bundle, err := bundles.Resolve(args[0])
		if err != nil {
			return gpu.Explanation{}, err
		}
		if bundle.LivePid() != 0 {
			return gpu.ExplainContainer(cmd.Context(), bundle.Dir, settings)
		}
		return gpu.ExplainBundle(cmd.Context(), bundle.Dir, settings)
	}
	for _, entry := range env {
		if !strings.Contains(entry, "=") {
			return gpu.Explanation{}, usageError(fmt.Sprintf("--env %q has no value: write KEY=VALUE", entry))
		}
	}
	if rootfs != "" {
		rootfs, err = filepath.Abs(rootfs)
		if err != nil {
			return gpu.Explanation{}, err
		}
	}
	return gpu.ExplainEnv(cmd.Context(), env, rootfs, settings), nil
}

func tabulateExplanation(t *table, e gpu.Explanation) {
	section := func(title string, lines ...string) {
		for _, line := range lines {
			t.row(title, line)
			title = ""
		}
	}
	switch {
	case e.Bypassed:
		section("Result:", "this runtime was bypassed, or its settings have changed since: the container lacks the edits that it would get now")
		section("Fix:", "create it again with runtimeClassName: nvidia, ctr run --runtime io.containerd.nvidia.v2, or the runtime nvshim-runc",
			"or make this runtime the default with nvshim install --default")
	case e.Refusal != "":
		// The refusal below takes the place of a result.
	case e.Request == nil:
		section("Result:", "the container is left untouched")
	case e.Recorded:
		section("Result:", "the container got this when it was created")
	default:
		section("Result:", "a container created now would get this")
	}
	if e.Refusal != "" {
		section("Refused:", e.Refusal)
	}
	if r := e.Request; r != nil {
		devices := r.List()
		if len(r.Minors) > 0 && len(r.IDs) == 0 {
			devices = "the nodes in the spec"
		}
		section("Request:", devices+", from "+r.Source)
	}
	section("Denied:", e.Denials...)
	section("Warnings:", e.Warnings...)
	if e.Driver != "" {
		section("Driver:", e.Driver+" with "+cmp.Or(e.Capabilities, "no capabilities"))
	}
	if e.Compat != "" {
		section("Compat:", e.Compat)
	}
	var devices, nodes, mounts, links []string
	for _, device := range e.Devices {
		devices = append(devices, device.Index+" "+device.UUID)
	}
	for _, node := range e.Nodes {
		if node.Path != "" {
			nodes = append(nodes, fmt.Sprintf("%s (%d:%d)", node.Path, node.Major, node.Minor))
		}
	}
	for _, mount := range e.Mounts {
		mounts = append(mounts, mount.Destination+" from "+mount.Source)
	}
	for _, link := range e.Links {
		links = append(links, link.Path+" -> "+link.Target)
	}
	if e.Privileged {
		devices = append(devices, "the container is privileged, so it can open every GPU")
	}
	section("GPUs:", devices...)
	section("Memory:", listLimits(e)...)
	section("Nodes:", nodes...)
	if len(e.Groups) > 0 {
		section("Groups:", strings.Trim(fmt.Sprint(e.Groups), "[]"))
	}
	section("Mounts:", mounts...)
	section("Masked:", e.MaskedPaths...)
	section("Links:", links...)
}

func listLimits(e gpu.Explanation) []string {
	var lines []string
	for _, limit := range e.Limits {
		lines = append(lines, describeLimits(limit.Soft, limit.Hard)+" on "+limit.UUID)
	}
	// The record of an earlier release has only the request.
	if len(lines) == 0 && e.Driver != "" && e.Request.Memory != nil {
		lines = append(lines, describeLimits(e.Request.Memory.Soft, e.Request.Memory.Hard))
	}
	return lines
}

func describeLimits(soft, hard uint64) string {
	switch {
	case hard == gpu.Unlimited:
		return fmt.Sprintf("%d MiB soft limit", soft>>20)
	case soft == 0:
		return fmt.Sprintf("%d MiB hard limit", hard>>20)
	}
	return fmt.Sprintf("%d MiB soft limit, %d MiB hard limit", soft>>20, hard>>20)
}
