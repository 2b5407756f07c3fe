package pipeline

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/problem"
)

func TestAHostCanEnforceLimitsOnlyWithEverythingThatTheyNeed(t *testing.T) {
	const both = "dmem\t0\t1\t1\nmisc\t0\t1\t1\n"
	for _, c := range []struct {
		name string
		// table is /proc/cgroups, and delegated is cgroup.controllers.
		table, delegated, dwords string
		v1                       bool
		change                   func(*device.GPU, *inventory.Inventory)
		controller               kernel.Controller
		cause                    string
	}{
		{name: "dmem wins, even in a pod that was not given it", table: both, delegated: "cpu misc", controller: kernel.DMem},
		{name: "misc serves if dmem is disabled", table: "dmem\t0\t1\t0\nmisc\t0\t1\t1\n", controller: kernel.Misc},
		{name: "a controller need not be in the table", delegated: "cpu misc\n", controller: kernel.Misc},
		{name: "the module can choose misc", table: both, dwords: "a=2; rmmemacctmode=0x1", controller: kernel.Misc},
		{name: "the module can leave the choice open", table: both, dwords: "RmMemacctMode=3", controller: kernel.DMem},
		{name: "the module can turn limits off", table: both, dwords: "RmMemacctMode=0", cause: "turns the driver's memory limits off"},
		{name: "the module's choice must exist", delegated: "misc", dwords: "RmMemacctMode=2", cause: "selects the dmem cgroup controller"},
		{name: "a controller on cgroup v1 is of no use", table: "misc\t4\t1\t1\n", cause: "neither the dmem nor the misc"},
		{name: "cgroup v1 has no limits", table: both, v1: true, cause: "does not use cgroup v2"},
		{name: "an old driver has none", table: both, change: func(_ *device.GPU, inv *inventory.Inventory) { inv.LimitsMemory = false }, cause: "has no memory limits"},
		{name: "MIG mode has none", table: both, change: func(g *device.GPU, _ *inventory.Inventory) { g.MIGEnabled = true }, cause: "MIG mode"},
		{name: "persistence mode must be on", table: both, change: func(g *device.GPU, _ *inventory.Inventory) { g.Persistent = new(false) }, cause: "persistence mode"},
		{name: "persistence mode must be known", table: both, change: func(g *device.GPU, _ *inventory.Inventory) { g.Persistent = nil }, cause: "persistence mode"},
	} {
		t.Run(c.name, func(t *testing.T) {
			root := t.TempDir()
			fixture.File(t, root+"/proc/cgroups", c.table)
			fixture.File(t, root+"/proc/driver/nvidia/params", `RegistryDwords: "`+c.dwords+"\"\nRegistryDwordsPerDevice: \"\"\n")
			if !c.v1 {
				fixture.File(t, root+"/sys/fs/cgroup/cgroup.controllers", c.delegated)
			}
			gpu, inv := device.GPU{Persistent: new(true)}, &inventory.Inventory{LimitsMemory: true}
			if c.change != nil {
				c.change(&gpu, inv)
			}
			err := Pipeline{Root: kernel.Root(root)}.CheckLimits(gpu, inv)
			if c.cause != "" {
				require.ErrorContains(t, err, c.cause)
				require.NotEmpty(t, problem.Of(err).Remedy)
				return
			}
			require.NoError(t, err)
			controller, _ := kernel.Root(root).MemoryController()
			require.Equal(t, c.controller, controller)
		})
	}
}
