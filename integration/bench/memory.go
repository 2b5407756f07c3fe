package main

import (
	"slices"
	"time"

	"nvshim/integration/internal/node"
)

// memory measures the shims when they are new, and again after they have done some work.
func (h *host) memory() error {
	containers, err := h.launchMemorySamples(everyKind)
	if err != nil {
		return err
	}
	fresh := residentAtRest(containers)
	for _, c := range containers {
		// The slow kinds have the stock shim, so their execs would show nothing new.
		if c.slow() {
			continue
		}
		for range 40 {
			if _, err := c.exec(0, "true"); err != nil {
				return err
			}
		}
	}
	used := residentAtRest(containers)
	header("KiB", "RssAnon of the shim", "After 40 execs")
	for _, k := range everyKind {
		afterExecs := ""
		if !k.slow() {
			afterExecs = used[k].versus(used[stock])
		}
		row(k.name, fresh[k].versus(fresh[stock]), afterExecs)
	}
	return nil
}

// launchMemorySamples starts five containers of each kind. They end with the sandbox.
func (h *host) launchMemorySamples(kinds []kind) ([]*container, error) {
	var containers []*container
	for _, j := range slices.Repeat(withOneGPU(smallImage, kinds...), 5) {
		c, err := h.launch(j)
		if err != nil {
			return nil, err
		}
		containers = append(containers, c)
	}
	return containers, nil
}

// residentAtRest returns the RssAnon of the containers' shims, in KiB. It waits
// first, because the stock shim returns free memory only every 30 seconds.
func residentAtRest(containers []*container) map[kind]samples {
	time.Sleep(35 * time.Second)
	resident := map[kind]samples{}
	for _, c := range containers {
		shim := node.StatusField(int(c.task.Pid()), "PPid")
		resident[c.kind] = append(resident[c.kind], float64(node.StatusField(shim, "RssAnon")))
	}
	return resident
}
