package simgpu

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
)

// Fault is a way in which the simulated hardware or its driver misbehaves.
type Fault string

// The value of each of these faults is a GPU's index. They work under both the simulated
// driver and NVIDIA's.
const (
	// LostGPU is a GPU that has fallen off the bus. Its node can be opened, but the GPU
	// answers no query.
	LostGPU Fault = "lost"
	// Uninitialised is a GPU whose initialisation fails, so that its node gives EIO.
	Uninitialised Fault = "uninitialised"
	// Drained is a GPU that accepts no new clients, as after `nvidia-smi drain`.
	Drained       Fault = "drained"
	NotPersistent Fault = "not_persistent"
	excludedGPU   Fault = "excluded"
)

// These faults affect the whole host, and also work under both drivers.
const (
	InitDelay   Fault = "delay_ms"     // how long NVML takes to start, in milliseconds
	Crash       Fault = "crash"        // 1 causes a segmentation fault when NVML starts
	FabricState Fault = "fabric_state" // NVML's code for the fabric state of every GPU
)

// These faults work only under the simulated NVML.
const (
	NeedsReset     Fault = "needs_reset"     // the index of a GPU whose recovery action is a reset
	RecoveryAction Fault = "recovery_action" // NVML's code for the recovery action of every GPU
	Brand          Fault = "brand"           // NVML's code for the brand, which is otherwise Tesla
)

// NVML's codes, for use as the values of faults.
const (
	GeForce           = 5
	NotSupported      = 3
	FabricInProgress  = 2
	FabricCompleted   = 3
	RecoverIMEXDomain = 5
)

// FailingCall returns a fault that makes the named function of the simulated NVML fail. The
// function returns the fault's value as its status.
func FailingCall(symbol string) Fault {
	return Fault(symbol)
}

// Set makes the fault occur, in running processes too.
func (f Fault) Set(value int) error {
	return setState(string(f), value)
}

// Clear ends the fault.
func (f Fault) Clear() error {
	return os.Remove(f.path())
}

// path returns the file that exists while the fault is set.
func (f Fault) path() string {
	return stateDir + "/" + string(f)
}

// value returns -1 if the fault is not set.
func (f Fault) value() int {
	content, _ := os.ReadFile(f.path())
	value, err := strconv.Atoi(string(content))
	if err != nil {
		return -1
	}
	return value
}

// Exclude reloads the module with a GPU named in NVreg_ExcludedGpus.
func Exclude(index int) error {
	return errors.Join(excludedGPU.Set(index), LoadModule(ModuleVersion()))
}

func setState(name string, value int) error {
	return replaceState(name, strconv.Itoa(value))
}

// replaceState replaces a state file atomically, so that a running NVML never reads a partly
// written one.
func replaceState(name, content string) error {
	path := stateDir + "/" + name
	return errors.Join(os.WriteFile(path+".new", []byte(content), 0o644), os.Rename(path+".new", path))
}

// RaiseXid sends an Xid event to the processes that listen for a GPU's.
func RaiseXid(index, xid int) error {
	return RaiseXidIn(index, Slice{GPUInstance: -1}, xid)
}

// RaiseXidIn is RaiseXid for an error that the driver attributes to one MIG device.
func RaiseXidIn(index int, slice Slice, xid int) error {
	file, err := os.OpenFile(stateDir+"/xids", os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(file, index, xid, slice.GPUInstance)
	return errors.Join(err, file.Close())
}

// Inits counts how often NVML was initialised on the host.
func Inits() int {
	log, _ := os.ReadFile(stateDir + "/inits")
	return bytes.Count(log, []byte("\n"))
}

// Unsupported returns one line for each request that the simulated kernel module received
// and does not implement.
func Unsupported() string {
	log, _ := os.ReadFile(stateDir + "/unsupported")
	return string(log)
}
