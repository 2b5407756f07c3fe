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
	// Details accompany a GPU's first Load, and only some of the later ones.
	Details *Details `json:"details,omitempty"`
}

// Load is a sample of how much a GPU is used. A field is nil if the GPU does not report it.
type Load struct {
	// UsedBytes includes the memory that the driver reserves for itself.
	UsedBytes   *uint64 `json:"usedBytes,omitempty"`
	BusyPercent *uint32 `json:"busyPercent,omitempty"`
	// WorkloadBytes is the memory that programs use, without that reserve.
	WorkloadBytes *uint64 `json:"workloadBytes,omitempty"`
}

// Details are the figures that cost more to read than a Load. A field is nil if the GPU does not
// report it.
type Details struct {
	Celsius *uint32 `json:"celsius,omitempty"`
	// SlowdownCelsius is the temperature at which the hardware cuts its clocks.
	SlowdownCelsius *uint32 `json:"slowdownCelsius,omitempty"`
	Milliwatts      *uint32 `json:"milliwatts,omitempty"`
	LimitMilliwatts *uint32 `json:"limitMilliwatts,omitempty"`
	// Throttled tells for each reason whether it holds the GPU's clocks down.
	Throttled map[string]bool `json:"throttled,omitempty"`
	// MIGBytes is the memory that programs use, by the UUID of each MIG device. The MIG devices of
	// one GPU instance all have the figure of that instance.
	MIGBytes map[string]uint64 `json:"migBytes,omitempty"`
	// PodBytes is the memory of the processes that the watcher can trace to a pod, first by the
	// UUID of the GPU or MIG device, and then by the pod's UID.
	PodBytes map[string]map[string]uint64 `json:"podBytes,omitempty"`
	Errors   MemoryErrors                 `json:"errors,omitzero"`
}

// MemoryErrors describe the damage to a GPU's memory. A field is nil if the GPU does not report it.
type MemoryErrors struct {
	// ECC counts from the time at which the driver last initialised the GPU.
	ECC         *ErrorCounts `json:"ecc,omitempty"`
	LifetimeECC *ErrorCounts `json:"lifetimeECC,omitempty"`
	Remapping   *Remapping   `json:"remapping,omitempty"`
}

// ErrorCounts has a count for each of the two types of memory error.
type ErrorCounts struct {
	Correctable   uint64 `json:"correctable"`
	Uncorrectable uint64 `json:"uncorrectable"`
}

// Remapping describes the memory rows that a GPU has replaced with spare ones.
type Remapping struct {
	// Rows are counted by the type of error that caused their replacement.
	Rows ErrorCounts `json:"rows"`
	// Pending is set if a replacement waits for a reset of the GPU.
	Pending bool `json:"pending,omitempty"`
	// Failed is set if a replacement has ever failed.
	Failed bool `json:"failed,omitempty"`
}
