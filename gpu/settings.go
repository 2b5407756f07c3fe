package gpu

import (
	"time"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/policy"
	"nvshim/gpu/internal/request/capability"
)

// Settings are the operator's choices. The zero value suits an ordinary host.
type Settings struct {
	// ProbeTimeout bounds the wait for a probe. Zero means one minute.
	ProbeTimeout time.Duration
	// DriverRoot is the folder that the driver is installed under. Empty means the
	// host's root, or else a driver container's.
	DriverRoot string
	// SearchPaths are folders to search for the driver's files before the usual ones.
	SearchPaths     []string
	NoModuleLoading bool

	// KubeletDir is where kubelet meets device plugins. Empty means the usual place.
	KubeletDir string

	// Request, Grant and Edits hold the settings of the pipeline's three deciding steps.
	Request policy.Policy
	Grant   grant.Policy
	Edits   edits.Policy

	// Warnings are about the settings themselves, and are logged with each request.
	Warnings []string
}

// The values of Settings.Grant.Requirements.
const (
	WarnOfRequirements  = grant.WarnOfRequirements
	EnforceRequirements = grant.EnforceRequirements
	IgnoreRequirements  = grant.IgnoreRequirements
)

// The values of Settings.Edits.IMEX.
const (
	CreateChannels   = edits.CreateChannels
	ExistingChannels = edits.ExistingChannels
	IgnoreChannels   = edits.IgnoreChannels
)

// DefaultKubeletDir is what an empty Settings.KubeletDir stands for.
const DefaultKubeletDir = kubelet.DefaultDir

// DefaultTrustedNamespaces is what a nil Settings.Request.TrustedNamespaces stands for.
func DefaultTrustedNamespaces() []string {
	return policy.DefaultTrustedNamespaces()
}

// Daemons lists the names that Settings.Edits.OmittedSockets takes.
func Daemons() []string {
	return edits.Daemons()
}

// AllowCapabilities denies every driver capability that is not in the
// comma-separated list.
func (s *Settings) AllowCapabilities(list string) error {
	allowed, err := capability.Parse(list, capability.All)
	s.Grant.DeniedCapabilities = capability.All &^ allowed
	return err
}
