package simgpu

import (
	"fmt"
	"strings"
)

// Reading is something that the simulated NVML reports about a device once a test has set it.
type Reading string

// Each comment lists the reading's values in order.
const (
	Temperature     Reading = "temperature" // degrees Celsius now, and at which the GPU slows down
	Power           Reading = "power"       // milliwatts drawn, and allowed
	ThrottleReasons Reading = "throttle"    // NVML's bit mask
	ECCErrors       Reading = "ecc"         // corrected and uncorrected errors, first volatile and then aggregate
	RemappedRows    Reading = "rows"        // rows with correctable and uncorrectable errors, then 0 or 1 for pending and for failed
	WorkloadMemory  Reading = "workload"    // bytes in use, without the driver's reserve
	Processes       Reading = "processes"   // the id and the bytes of each compute process
	AddressingMode  Reading = "addressing"  // 0 for none, 1 for HMM and 2 for ATS
)

// Set changes the reading of the GPU or MIG device with the given UUID, in running processes too.
func (r Reading) Set(uuid string, values ...int) error {
	return replaceState(string(r)+"-"+uuid, strings.Trim(fmt.Sprint(values), "[]"))
}
