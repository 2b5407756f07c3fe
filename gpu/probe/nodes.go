package probe

import (
	"maps"
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/internal/rootless"
)

// createNodes creates the nodes for CUDA and displays, except those that the operator withholds.
// An ordinary user can create none, and depends on root's probe for them. createNodes records in
// facts which of the GPUs' nodes the host has now.
func createNodes(facts *inventory.KernelFacts, driverRoot string) (host.Snapshot, error) {
	facts.Nodes = map[string]bool{}
	cards := slices.DeleteFunc(slices.Clone(facts.Cards), func(card kernel.Card) bool { return card.Excluded || card.Minor < 0 })
	snapshot, err := host.Read(kernel.Host, host.Scope{DriverRoot: driverRoot, Cards: cards})
	if err != nil {
		return host.Snapshot{}, err
	}
	if !rootless.Active() {
		err = host.EnsureNodes(kernel.Host, append(snapshot.ForCUDA(), snapshot.Modeset...))
	}
	for _, card := range cards {
		path := device.NodePath(card.Minor)
		facts.Nodes[path] = kernel.Host.HasNode(path)
		if slices.Contains(snapshot.Withheld, path) {
			facts.WithheldNodes = append(facts.WithheldNodes, path)
		}
	}
	return snapshot, err
}

// createMIGNodes creates the nodes of the GPUs' MIG devices, for the sake of rootless engines.
func createMIGNodes(gpus []device.GPU, driverRoot string) error {
	scope := host.Scope{DriverRoot: driverRoot}
	for _, gpu := range gpus {
		for _, mig := range gpu.MIG {
			scope.Capabilities = append(scope.Capabilities, kernel.InstanceCapabilities(gpu.Minor, mig.GPUInstance, mig.ComputeInstance)...)
		}
	}
	if len(scope.Capabilities) == 0 || rootless.Active() {
		return nil
	}
	snapshot, err := host.Read(kernel.Host, scope)
	if err != nil {
		return err
	}
	return host.EnsureNodes(kernel.Host, slices.Collect(maps.Values(snapshot.Capabilities)))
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
