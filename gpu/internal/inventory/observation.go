package inventory

// WatchVerb is the command of nvshim that watches GPUs for its parent. It takes
// NVML's path and each GPU as UUID=/dev/nvidiaN, and writes Observations to descriptor 3.
const WatchVerb = "nvidia-watch"

// Observation is one message from the watcher about a GPU.
type Observation struct {
	UUID string `json:"uuid"`
	// Xid is the number of an error that the driver has raised, or 0.
	Xid uint64 `json:"xid,omitempty"`
	// GPUInstance is set if the driver attributes the Xid to one MIG instance.
	GPUInstance *int `json:"gpuInstance,omitempty"`
	// Trouble says why the GPU should take no new work, or is empty.
	Trouble string `json:"trouble,omitempty"`
	// NoXids is set if the driver cannot report this GPU's Xids.
	NoXids bool  `json:"deaf,omitempty"`
	Load   *Load `json:"load,omitempty"`
}

// Load is a sample of how much a GPU is used. A field is nil if the GPU does not report it.
type Load struct {
	UsedBytes   *uint64 `json:"usedBytes,omitempty"`
	BusyPercent *uint32 `json:"busyPercent,omitempty"`
}
