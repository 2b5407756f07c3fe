package inventory

// WatchVerb is the command of nvshim that watches GPUs for its parent. It takes
// NVML's path and each GPU as UUID=/dev/nvidiaN, and writes Observations to descriptor 3.
const WatchVerb = "nvidia-watch"

// Observation is one piece of news about a GPU.
type Observation struct {
	UUID string `json:"uuid"`
	// Xid is the number of an error that the driver has raised, or 0.
	Xid uint64 `json:"xid,omitempty"`
	// GPUInstance is set if the driver attributes the Xid to one MIG instance.
	GPUInstance *int `json:"gpuInstance,omitempty"`
	// Trouble is as in GPU.
	Trouble string `json:"trouble,omitempty"`
	// Deaf means that the GPU's Xids will not be reported.
	Deaf bool  `json:"deaf,omitempty"`
	Load *Load `json:"load,omitempty"`
}

// Load has nil where the GPU does not tell.
type Load struct {
	UsedBytes   *uint64 `json:"usedBytes,omitempty"`
	BusyPercent *uint32 `json:"busyPercent,omitempty"`
}
