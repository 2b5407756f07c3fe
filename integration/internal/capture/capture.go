// Package capture defines the archive in which gputest records the facts of a GPU host. The
// archive is a gzipped tar file with these entries:
//
//	host.json               Host
//	machine/                mounts, cgroups, the kernel's config and log, and the like
//	before/, after/         the kernel's files under their absolute paths, before and
//	                        after the first NVML call
//	nodes-before.json       []Node, and likewise nodes-after.json
//	driver-files.json       []File
//	nvidia-smi/query.txt    the output of `nvidia-smi -q`; query.json holds it as []Field
//	nvidia-smi/gpus.csv     the output for GPUQuery; gpus.json holds it as []GPU
//	nvshim/list.json        the output of `nvshim list --json`
//	nvml/probe.txt          a line "symbol code" for each NVML call; likewise watcher.txt
//	steps.json              []Step; each step's output is under steps/
//	containerd.log          containerd's log
//	containers/<id>/        each container's config.json, as runc got it
//	cuts.json               []Cut
//
// A run can end at any point, so any entry but cuts.json may be missing.
package capture

import "time"

// The names of the archive's entries.
const (
	HostEntry          = "host.json"
	DriverFilesEntry   = "driver-files.json"
	QueryTextEntry     = "nvidia-smi/query.txt"
	QueryEntry         = "nvidia-smi/query.json"
	GPUsTextEntry      = "nvidia-smi/gpus.csv"
	GPUsEntry          = "nvidia-smi/gpus.json"
	ListingEntry       = "nvshim/list.json"
	ProbeCallsEntry    = "nvml/probe.txt"
	WatcherCallsEntry  = "nvml/watcher.txt"
	StepsEntry         = "steps.json"
	ContainerdLogEntry = "containerd.log"
	CutsEntry          = "cuts.json"
)

// Moment says when a Snapshot was taken. Its value names the snapshot's folder.
type Moment string

// The moments before and after the first NVML call.
const (
	Before Moment = "before"
	After  Moment = "after"
)

// NodesEntry names the listing of the device nodes at this moment.
func (m Moment) NodesEntry() string {
	return "nodes-" + string(m) + ".json"
}

// Capture is the content of an archive. A field has its zero value if the archive lacks the
// entry for it.
type Capture struct {
	Host          Host
	Before, After Snapshot
	DriverFiles   []File
	Query         []Field
	GPUs          []GPU
	Listing       Listing
	// ProbeCalls and WatcherCalls are in the order in which the calls returned.
	// They include the calls that NVIDIA's NVML makes to its own exported functions.
	ProbeCalls, WatcherCalls []Call
	Steps                    []Step
	Cuts                     []Cut
	// Entries holds every file of the archive by name, including those decoded above.
	Entries map[string][]byte
}

// Host describes the machine and the environment that gputest ran in.
type Host struct {
	Kernel       string `json:"kernel"`
	Architecture string `json:"architecture"`
	Path         string `json:"path"`
	LibraryPath  string `json:"libraryPath"`
	// Simulated is set if the GPUs' entries in /proc are ordinary files and do not come from
	// a kernel module.
	Simulated bool `json:"simulated"`
}

// Snapshot is what the kernel showed of the driver at one moment.
type Snapshot struct {
	// Files holds each file's content by absolute path.
	Files map[string]string
	// Folders are the driver's folders, empty ones included, parents first.
	Folders []string
	Nodes   []Node
}

// Access is a file's owner and its permission bits, as chmod(2) takes them.
type Access struct {
	Mode uint32 `json:"mode"`
	UID  uint32 `json:"uid"`
	GID  uint32 `json:"gid"`
}

// Node is a character device.
type Node struct {
	Path  string `json:"path"`
	Major uint32 `json:"major"`
	Minor uint32 `json:"minor"`
	Access
}

// FileType is the type of a File.
type FileType string

// The types of File.
const (
	Regular FileType = "file"
	Folder  FileType = "folder"
	Link    FileType = "link"
)

// File is one of the driver's files.
type File struct {
	// Path is absolute, and only its last element can be a symbolic link.
	Path string   `json:"path"`
	Type FileType `json:"type"`
	Access
	Size int64 `json:"size"`
	// Target is the text of a link.
	Target string `json:"target,omitempty"`
	SONAME string `json:"soname,omitempty"`
	// ELFClass is 32 or 64 for an ELF file, and otherwise 0.
	ELFClass int `json:"elfClass,omitempty"`
	// Mount is the mount point of the filesystem that holds the file.
	Mount    string `json:"mount"`
	ReadOnly bool   `json:"readOnly"`
	// InLinkerCache is set if the host's linker cache lists this path.
	InLinkerCache bool `json:"inLinkerCache"`
	// Content is the file's text. It is set only for a manifest.
	Content string `json:"content,omitempty"`
}

// Listing is the part of `nvshim list --json` that the checks use.
type Listing struct {
	Driver struct {
		Version     string `json:"version"`
		CUDAVersion string `json:"cudaVersion"`
		Files       int    `json:"files"`
		View        string `json:"view"`
		WhyNoView   string `json:"whyNoView"`
	} `json:"driver"`
	GPUs []ListedGPU `json:"gpus"`
}

// ListedGPU is a GPU of a Listing.
type ListedGPU struct {
	Index int    `json:"index"`
	UUID  string `json:"uuid"`
	Minor int    `json:"minor"`
	BusID string `json:"busID"`
	Model string `json:"model"`
	Fault string `json:"fault"`
	MIG   []struct {
		UUID        string `json:"uuid"`
		Profile     string `json:"profile"`
		GPUInstance int    `json:"gpuInstance"`
		GPUSlices   int    `json:"gpuSlices"`
	} `json:"mig"`
}

// Call is a call of an NVML function, with the code that it returned.
type Call struct {
	Symbol string
	Code   int
}

// Verdict is the outcome of a Step.
type Verdict string

// The verdicts. Skip means that the step checked nothing.
const (
	Pass Verdict = "PASS"
	Fail Verdict = "FAIL"
	Skip Verdict = "SKIP"
)

// Step is one check.
type Step struct {
	Claim   string  `json:"claim"`
	Verdict Verdict `json:"verdict"`
	// Detail holds what the step measured, and why it failed or was skipped.
	Detail   string        `json:"detail,omitempty"`
	Duration time.Duration `json:"duration"`
	// Output names the entry with the step's commands and their output, if it has any.
	Output string `json:"output,omitempty"`
}

// Cut records that an entry was too large to be kept whole.
type Cut struct {
	Name string `json:"name"`
	// Size is the entry's full size in bytes. Kept is 0 if the entry was left out.
	Size int `json:"size"`
	Kept int `json:"kept"`
}
