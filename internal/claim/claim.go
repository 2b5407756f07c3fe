// Package claim holds what the two halves of the DRA driver tell each other, and the stored record of
// a prepared claim. One half knows the node's GPUs, and the other knows Kubernetes. They meet in
// these plain types, so that only the program nvshim-dra has to link client-go.
package claim

// Driver is the name under which Kubernetes knows the DRA driver. NVIDIA's has the same.
const Driver = "gpu.nvidia.com"

// Options are the operator's choices for the DRA driver, besides those that the device plugin has too.
type Options struct {
	// Sharing lets claims ask for a part of a device's memory.
	Sharing bool
	// SchedulingOnly also offers shares of the devices that cannot enforce them.
	SchedulingOnly bool
	// CDIFolder takes a file for each prepared claim.
	CDIFolder string
	// Cgroups is where the driver sees the host's /sys/fs/cgroup.
	Cgroups string
	// HostState and HostPrograms are set for a driver in a pod. The first is where the pod sees the
	// folder of the host's inventory. The second is the host's own path of the folder with the shim.
	HostState, HostPrograms string
}

// Shares says what a claim for a part of a device's memory gets. The values are those of an attribute.
type Shares string

// The kinds of Shares.
const (
	NoShares       Shares = "none"
	Enforced       Shares = "enforced"
	SchedulingOnly Shares = "scheduling-only"
)

// Device is a GPU or a MIG device that the node offers.
type Device struct {
	Name string
	// BusID is empty and NUMANode is nil if the driver does not report them.
	BusID    string
	NUMANode *int
	// Texts and Versions hold the attributes of those types, by name.
	Texts, Versions map[string]string
	// MemoryBytes is the capacity that claims can share. Counts holds the other capacities, by name.
	MemoryBytes uint64
	Counts      map[string]int
	Shares      Shares
	// Fault says why the device takes no new claim, or is empty. Xid is the number of the error that
	// caused it, if one did. IsLost is set if the GPU no longer answers.
	Fault, Xid string
	IsLost     bool
}

// Ref identifies a ResourceClaim.
type Ref struct {
	UID       string `json:"uid"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

func (r Ref) String() string {
	return r.Namespace + "/" + r.Name
}

// Claim is what the scheduler has allocated to a ResourceClaim on this node.
type Claim struct {
	Ref
	Results []Result
}

// Result is one device of a Claim.
type Result struct {
	Device string `json:"device"`
	// ShareID is empty unless the device can be allocated several times. ShareBytes is then the
	// memory that the scheduler has counted for this result.
	ShareID    string `json:"shareID,omitempty"`
	ShareBytes uint64 `json:"shareBytes,omitempty"`
	// Admin access occupies nothing, and has no limit.
	Admin bool `json:"admin,omitempty"`
	// ToleratesFault is set if the request has a toleration for the taint of a faulty device.
	ToleratesFault bool `json:"-"`
}
