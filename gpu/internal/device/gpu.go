package device

// GPU is one physical GPU.
type GPU struct {
	// Index is NVML's, the one that nvidia-smi shows. Unlisted GPUs follow NVML's last.
	Index int    `json:"index"`
	UUID  string `json:"uuid"`
	// Minor is the N of /dev/nvidiaN. It need not equal Index.
	Minor int `json:"minor"`
	// The fields from BusID to NUMANode are zero where the driver does not tell.
	BusID       string `json:"busID,omitempty"`
	Model       string `json:"model,omitempty"`
	MemoryBytes uint64 `json:"memoryBytes,omitempty"`
	// Brand is spelled as in NVIDIA_REQUIRE_* variables.
	Brand string `json:"brand,omitempty"`
	// Arch is the compute capability, as "9.0".
	Arch       string `json:"arch,omitempty"`
	Persistent *bool  `json:"persistent,omitempty"`
	NUMANode   *int   `json:"numaNode,omitempty"`
	// MIGCapable GPUs can be split. MIGEnabled ones are, if only into nothing.
	MIGCapable bool `json:"migCapable,omitempty"`
	MIGEnabled bool `json:"migEnabled,omitempty"`
	// MIG devices are in index order.
	MIG []MIGDevice `json:"mig,omitempty"`
	// Links lead to the other GPUs.
	Links []Link `json:"links,omitempty"`
	// Fabric is FabricReady, or says why the GPU has not joined its NVSwitch fabric. It is
	// empty if there is none, and on GPUs before Hopper, which do not tell.
	Fabric string `json:"fabric,omitempty"`
	// Trouble says why a GPU that does answer should take no new work.
	Trouble string `json:"trouble,omitempty"`
	// AsksForReset is set if the Trouble is one that only a reset or a reboot ends.
	AsksForReset bool `json:"asksForReset,omitempty"`
	// NeedsNoRecovery is set if the driver has answered that the GPU needs no recovery action.
	// It is not set if the query failed, as it does on drivers before 565.
	NeedsNoRecovery bool `json:"needsNoRecovery,omitempty"`
	// Advice is a request of the driver's that does not keep the GPU from working.
	Advice string `json:"advice,omitempty"`
	// Fault says why NVML could not identify the GPU. If it is set, only Index, BusID,
	// NUMANode and Unlisted are meaningful.
	Fault string `json:"fault,omitempty"`
	// Unlisted is set for a faulty GPU that the kernel has and NVML has dropped. Until it
	// returns, each GPU with a higher bus id has an index that is one lower than usual.
	Unlisted bool `json:"unlisted,omitempty"`
}

// FabricReady is the value of GPU.Fabric for a GPU that has joined its fabric.
const FabricReady = "ready"

// MIGDevice is a compute instance within a GPU instance.
type MIGDevice struct {
	// Index is its place among the GPU's, the N of "0:N".
	Index           int    `json:"index"`
	UUID            string `json:"uuid"`
	GPUInstance     int    `json:"gpuInstance"`
	ComputeInstance int    `json:"computeInstance"`
	// CapabilityMinors are those of the two nodes that give access to it.
	CapabilityMinors []uint32 `json:"capabilityMinors,omitempty"`
	// Profile is a name like "1g.5gb", "1c.2g.10gb" or "1g.5gb+me". It and the
	// figures are zero where the driver does not tell.
	Profile         string `json:"profile,omitempty"`
	MemoryBytes     uint64 `json:"memoryBytes,omitempty"`
	Multiprocessors int    `json:"multiprocessors,omitempty"`
	GPUSlices       int    `json:"gpuSlices,omitempty"`
	ComputeSlices   int    `json:"computeSlices,omitempty"`
	// Engines counts the copy, decoder, encoder, jpeg and ofa engines.
	Engines map[string]int `json:"engines,omitempty"`
}

// Link describes the way to another GPU.
type Link struct {
	// To is the other GPU's index.
	To      int `json:"to"`
	NVLinks int `json:"nvlinks,omitempty"`
	// PCIe is empty where the driver does not tell.
	PCIe PCIePath `json:"pcie,omitempty"`
}

// PCIePath is what two GPUs share, named as by `nvidia-smi topo`.
type PCIePath string

// The paths, from the nearest to the farthest.
const (
	SameBoard       PCIePath = "BOARD"
	OneSwitch       PCIePath = "PIX"
	SeveralSwitches PCIePath = "PXB"
	HostBridge      PCIePath = "PHB"
	SameNUMANode    PCIePath = "NODE"
	SameSystem      PCIePath = "SYS"
)
