package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"sync"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/bundles"
	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/text"
	"nvshim/gpu"
	"nvshim/internal/rootless"
)

type holder struct {
	Namespace string `json:"namespace,omitempty"`
	ID        string `json:"id"`
	Pid       int    `json:"pid"`
	gpu.Holding
}

type holders struct {
	Containers []holder `json:"containers"`
}

func psCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ps",
		Short: "List which container and pod holds which GPU",
		Long: `List the running containers that can open a GPU, whether they got it from this
runtime, through CDI or as a device node. The command reads their bundles and
processes, so containerd does not have to be running. Root sees the containers of
root's engines, and an ordinary user sees those of that user's rootless engines.

A privileged container can open every GPU. It is listed only with the GPUs that it
asked for or has a node of, and is marked as privileged.`,
		Example: "  sudo nvshim ps\n  sudo nvshim ps --json | jq '.containers[].pod'",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			all := bundles.All()
			// An empty list would tell someone who forgot sudo that the GPUs are free.
			if len(all) == 0 && rootless.Active() {
				return errors.New("this user has no rootless container, and only root can read the other containers' bundles: run this with sudo")
			}
			// Without an inventory, GPUs are named by their nodes.
			inventory := sync.OnceValue(func() *gpu.Inventory {
				settings, err := config.Load()
				if err != nil {
					// A probe with the default settings might load modules that the operator forbids.
					fmt.Fprintln(os.Stderr, "nvshim: naming some GPUs by their nodes:", text.Printable(err.Error()))
					return nil
				}
				inv, _ := gpu.CurrentInventory(cmd.Context(), settings)
				return inv
			})
			list := holders{Containers: []holder{}}
			for _, bundle := range all {
				pid := bundle.LivePid()
				if pid == 0 {
					continue
				}
				holding, err := gpu.HoldingOf(bundle.Dir, inventory)
				if err != nil && !errors.Is(err, fs.ErrNotExist) {
					return err
				}
				if len(holding.Devices) > 0 {
					list.Containers = append(list.Containers, holder{Namespace: bundle.Namespace, ID: bundle.ID, Pid: pid, Holding: holding})
				}
			}
			if rootless.Active() {
				fmt.Fprintln(os.Stderr, "nvshim: listing only this user's rootless containers: run this with sudo for root's")
			}
			return show(cmd, list, tabulateHolders)
		},
	}
	addJSONFlag(cmd)
	return cmd
}

func tabulateHolders(t *table, list holders) {
	t.row("GPU", "UUID", "NAMESPACE", "CONTAINER", "PID", "POD")
	for _, h := range list.Containers {
		id, pod := h.ID, "-"
		const generatedLength, shown = 64, 12
		if len(id) == generatedLength {
			id = id[:shown]
		}
		if h.Privileged {
			id += " (privileged)"
		}
		if h.Pod != nil {
			pod = h.Pod.Namespace + "/" + cmp.Or(h.Pod.Name, h.Pod.UID) + "/" + h.Pod.Container
		}
		for _, device := range h.Devices {
			t.row(device.Index, cmp.Or(device.UUID, unknown), cmp.Or(h.Namespace, "-"), id, strconv.Itoa(h.Pid), pod)
		}
	}
}
