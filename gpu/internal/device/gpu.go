package device

// GPU is one physical GPU.
//
// Two fields report that a GPU is not working, and at most one of them is set. Fault means that
// the GPU is unidentified: NVML cannot describe it, so no container can get it. Trouble means
// that the GPU is identified but unhealthy.
type GPU struct {
	// Index is NVML's index, which nvidia-smi shows. Unlisted GPUs are numbered after NVML's last
	// GPU.
	Index int    `json:"index"`
	UUID  string `json:"uuid"`
	// Minor is the N of /dev/nvidiaN. It need not equal Index.
	Minor int `json:"minor"`
	// Each field from BusID to NUMANode is zero if the driver does not report it.
	BusID       string `json:"busID,omitempty"`
	Model       string `json:"model,omitempty"`
	MemoryBytes uint64 `json:"memoryBytes,omitempty"`
	// Brand is spelled as in NVIDIA_REQUIRE_* variables.
	Brand string `json:"brand,omitempty"`
	// Arch is the compute capability, such as "9.0".
	Arch       string `json:"arch,omitempty"`
	Persistent *bool  `json:"persistent,omitempty"`
	// AddressingMode says how the GPU reaches the host's memory: "HMM", "ATS" or "None".
	AddressingMode string `json:"addressingMode,omitempty"`
	NUMANode       *int   `json:"numaNode,omitempty"`
	// MIGCapable means that the GPU supports MIG, whether or not MIG mode is on.
	MIGCapable bool `json:"migCapable,omitempty"`
	// MIGEnabled means that MIG mode is on, even if no instance exists.
	MIGEnabled bool `json:"migEnabled,omitempty"`
	// MIG lists the GPU's MIG devices in index order.
	MIG []MIGDevice `json:"mig,omitempty"`
	// Links describes the connection to each other GPU.
	Links []Link `json:"links,omitempty"`
	// Fabric is FabricReady, or says why the GPU has not joined its NVSwitch fabric. It is empty
	// if the host has no fabric, and on GPUs before Hopper, which do not report it.
	Fabric string `json:"fabric,omitempty"`
	// Trouble says why an identified GPU is unhealthy and should take no new work, for example
	// because it needs a reset. The other fields are still valid.
	Trouble string `json:"trouble,omitempty"`
	// AsksForReset is set if only a reset or a reboot can end the Trouble.
	AsksForReset bool `json:"asksForReset,omitempty"`
	// NeedsNoRecovery is set if the driver has answered that the GPU needs no recovery action.
	// It is not set if the query failed, as it does on drivers before 565.
	NeedsNoRecovery bool `json:"needsNoRecovery,omitempty"`
	// Advice is an action that the driver recommends, although the GPU still works.
	Advice string `json:"advice,omitempty"`
	// Fault says why NVML could not identify the GPU, for example because it has fallen off the
	// bus. Such a GPU has no UUID and no minor: only Index, BusID, NUMANode and Unlisted are
	// valid.
	Fault string `json:"fault,omitempty"`
	// Unlisted is set, together with Fault, for a GPU that the kernel has but NVML leaves out of
	// its list. Until that GPU returns, each GPU with a higher bus id has an index that is one
	// lower than usual.
	Unlisted bool `json:"unlisted,omitempty"`
}

// FabricReady is the value of GPU.Fabric for a GPU that has joined its fabric.
const FabricReady = "ready"

// MIGDevice is a compute instance within a GPU instance.
type MIGDevice struct {
	// Index is the device's position on its GPU, the N of "0:N".
	Index           int    `json:"index"`
	UUID            string `json:"uuid"`
	GPUInstance     int    `json:"gpuInstance"`
	ComputeInstance int    `json:"computeInstance"`
	// CapabilityMinors are the minors of the two nodes in /dev/nvidia-caps that give access to
	// the device.
	CapabilityMinors []uint32 `json:"capabilityMinors,omitempty"`
	// Profile is a name like "1g.5gb", "1c.2g.10gb" or "1g.5gb+me". Each field from Profile to
	// Engines is zero if the driver does not report it.
	Profile         string `json:"profile,omitempty"`
	MemoryBytes     uint64 `json:"memoryBytes,omitempty"`
	Multiprocessors int    `json:"multiprocessors,omitempty"`
	GPUSlices       int    `json:"gpuSlices,omitempty"`
	ComputeSlices   int    `json:"computeSlices,omitempty"`
	// Engines counts the copy, decoder, encoder, jpeg and ofa engines.
	Engines map[string]int `json:"engines,omitempty"`
	// Placement is nil if the driver does not let the probe query the GPU instance.
	Placement *Placement `json:"placement,omitempty"`
}

// Placement says which part of its GPU a GPU instance occupies.
type Placement struct {
	// ProfileID is the number by which "nvidia-smi mig" knows the instance's profile.
	ProfileID int `json:"profileID"`
	// Start and Size count the GPU's memory slices.
	Start int `json:"start"`
	Size  int `json:"size"`
}

// Link describes how a GPU is connected to another GPU.
type Link struct {
	// To is the other GPU's index.
	To      int `json:"to"`
	NVLinks int `json:"nvlinks,omitempty"`
	// PCIe is empty if the driver does not report it.
	PCIe PCIePath `json:"pcie,omitempty"`
}

// PCIePath is the nearest part of the PCIe tree that two GPUs share. Its values are the names
// that `nvidia-smi topo` uses.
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
