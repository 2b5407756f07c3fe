package probe

import (
	"maps"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
)

// createNodes creates the nodes that CUDA needs, except those that the operator withholds. It
// records in facts which of the GPUs' nodes the host has now.
func createNodes(facts *inventory.KernelFacts, driverRoot string) error {
	facts.Nodes = map[string]bool{}
	cards := slices.DeleteFunc(slices.Clone(facts.Cards), func(card kernel.Card) bool { return card.Excluded || card.Minor < 0 })
	snapshot, err := host.Read(kernel.Host, host.Scope{DriverRoot: driverRoot, Cards: cards})
	if err != nil {
		return err
	}
	err = host.EnsureNodes(kernel.Host, snapshot.ForCUDA())
	for _, card := range cards {
		path := device.NodePath(card.Minor)
		facts.Nodes[path] = kernel.Host.HasNode(path)
		if slices.Contains(snapshot.Withheld, path) {
			facts.WithheldNodes = append(facts.WithheldNodes, path)
		}
	}
	return err
}

// dropWithheldMIG removes from a GPU each MIG device for which the operator withholds a
// capability's node, and records those nodes in facts. NVML still lists such a device for a
// process that may monitor all instances.
func dropWithheldMIG(gpu *device.GPU, facts *inventory.KernelFacts, driverRoot string) {
	if len(gpu.MIG) == 0 {
		return
	}
	capabilities := func(mig device.MIGDevice) []string {
		return kernel.InstanceCapabilities(gpu.Minor, mig.GPUInstance, mig.ComputeInstance)
	}
	scope := host.Scope{DriverRoot: driverRoot}
	for _, mig := range gpu.MIG {
		scope.Capabilities = append(scope.Capabilities, capabilities(mig)...)
	}
	// If this fails, so does the start of a container that asks for the device, which reports it.
	snapshot, _ := host.Read(kernel.Host, scope)
	gpu.MIG = slices.DeleteFunc(gpu.MIG, func(mig device.MIGDevice) bool {
		return slices.ContainsFunc(capabilities(mig), func(name string) bool { return snapshot.WithheldCapabilities[name] != "" })
	})
	for _, path := range slices.Sorted(maps.Values(snapshot.WithheldCapabilities)) {
		facts.WithheldNodes, facts.Nodes[path] = append(facts.WithheldNodes, path), kernel.Host.HasNode(path)
	}
}
