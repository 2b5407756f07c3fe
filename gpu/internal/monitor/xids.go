package monitor

import "slices"

// The Xids are sorted by the immediate action that NVIDIA's catalogue gives for each:
// https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html

// DefaultIgnoredXids returns the Xids that need no action, or only a restart of the program
// that caused them.
func DefaultIgnoredXids() []uint64 {
	noAction := []uint64{14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
	restartProgram := []uint64{
		8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 94,
		96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135, 139,
	}
	// 45 says that the driver has cleaned up after another error or a killed program. 154 says
	// that the recovery action has changed, and the watcher reads that action itself.
	consequences := []uint64{45, 154}
	return slices.Sorted(slices.Values(slices.Concat(noAction, restartProgram, consequences)))
}

// needsReset reports whether a GPU stays faulty after the Xid until it is reset. Such a GPU
// passes a probe, and drivers before 565 have no other way to tell.
func needsReset(xid uint64) bool {
	return slices.Contains([]uint64{46, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158}, xid)
}

// XidPolicy says which Xids take a device out of service: all that are not ignored.
type XidPolicy struct {
	Ignored   []uint64
	IgnoreAll bool
	// Critical Xids take a device out even if they are also ignored.
	Critical []uint64
}

func (p XidPolicy) ignores(xid uint64) bool {
	return !slices.Contains(p.Critical, xid) && (p.IgnoreAll || slices.Contains(p.Ignored, xid))
}
