package probe

import (
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
)

// deniedMinors returns the minors of the cards that this process's device cgroup does not let it
// open.
func deniedMinors(cards []kernel.Card) []int {
	var minors []int
	for _, card := range cards {
		if kernel.Host.DeniesNode(device.NodePath(card.Minor)) {
			minors = append(minors, card.Minor)
		}
	}
	return minors
}

// matchCards matches NVML's GPUs with the kernel's cards, and gives each GPU its card's bus id.
//
// NVML silently leaves out a GPU that fails to initialise or is being drained, and lowers the
// indices of the later ones. matchCards appends such a GPU as an unlisted one with a Fault. lost
// holds the bus ids of the GPUs that NVML lists but cannot identify.
func matchCards(gpus []device.GPU, facts inventory.KernelFacts, lost []string) []device.GPU {
	for _, card := range facts.Cards {
		identified := slices.IndexFunc(gpus, func(gpu device.GPU) bool {
			// NVML has no address for some GPUs, so match by minor if the kernel reports one.
			return gpu.Fault == "" && (gpu.Minor == card.Minor || (card.Minor < 0 && gpu.BusID == card.BusID))
		})
		// NVML and the kernel both order GPUs by their address.
		unidentified := slices.IndexFunc(gpus, func(gpu device.GPU) bool { return gpu.Fault != "" && gpu.BusID == "" })
		switch {
		case identified >= 0:
			gpus[identified].BusID = card.BusID
		case card.Excluded || slices.Contains(facts.DeniedMinors, card.Minor) || slices.Contains(facts.WithheldNodes, device.NodePath(card.Minor)):
			// The operator has hidden this GPU, so NVML is right to leave it out.
		case unidentified >= 0 && slices.Contains(lost, card.BusID):
			gpus[unidentified].BusID = card.BusID
		default:
			gpus = append(gpus, device.GPU{
				Index: len(gpus), BusID: card.BusID, Unlisted: true,
				Fault: "NVML does not list " + card.BusID + ", which failed to initialise or is being drained",
			})
		}
	}
	return gpus
}

// addKernelDetails fills in the fields that come from the kernel and not from NVML.
func addKernelDetails(gpu *device.GPU) {
	if gpu.BusID != "" {
		gpu.NUMANode = kernel.Host.NUMANode(gpu.BusID)
	}
	for i, mig := range gpu.MIG {
		for _, name := range kernel.InstanceCapabilities(gpu.Minor, mig.GPUInstance, mig.ComputeInstance) {
			if minor, _, err := kernel.Host.Capability(name); err == nil {
				gpu.MIG[i].CapabilityMinors = append(gpu.MIG[i].CapabilityMinors, minor)
			}
		}
	}
}
