package probe

import (
	"slices"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
)

// deniedMinors returns those of the cards that this process's device cgroup keeps it from.
func deniedMinors(cards []kernel.Card) []int {
	var minors []int
	for _, card := range cards {
		if kernel.Host.DeniesNode(device.NodePath(card.Minor)) {
			minors = append(minors, card.Minor)
		}
	}
	return minors
}

// matchCards accounts for every card that NVML should have listed. NVML silently drops a
// GPU that fails to initialise or is being drained, and moves the later ones up. Such a
// GPU is added at the end, as a faulty one. lost holds the bus ids of the GPUs that NVML
// lists but that do not answer.
func matchCards(gpus []device.GPU, facts inventory.KernelFacts, lost []string) []device.GPU {
	for _, card := range facts.Cards {
		answering := slices.IndexFunc(gpus, func(gpu device.GPU) bool {
			// Some GPUs do not tell NVML their address, and the kernel may not tell a minor.
			return gpu.Fault == "" && (gpu.Minor == card.Minor || (card.Minor < 0 && gpu.BusID == card.BusID))
		})
		// NVML and the kernel both order GPUs by their address.
		faulty := slices.IndexFunc(gpus, func(gpu device.GPU) bool { return gpu.Fault != "" && gpu.BusID == "" })
		switch {
		case answering >= 0:
			gpus[answering].BusID = card.BusID
		case card.Excluded || slices.Contains(facts.DeniedMinors, card.Minor):
		case faulty >= 0 && slices.Contains(lost, card.BusID):
			gpus[faulty].BusID = card.BusID
		default:
			gpus = append(gpus, device.GPU{
				Index: len(gpus), BusID: card.BusID, Unlisted: true,
				Fault: "NVML does not list " + card.BusID + ", which failed to initialise or is being drained",
			})
		}
	}
	return gpus
}

func addKernelsKnowledge(gpu *device.GPU) {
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
