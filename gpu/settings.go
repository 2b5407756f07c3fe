package gpu

import (
	"time"

	"nvshim/gpu/internal/capability"
	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/request"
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

	// Each step has a policy of its own.
	Request request.Policy
	Grant   grant.Policy
	Edits   edits.Policy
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
