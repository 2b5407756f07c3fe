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

// These take a GPU's index, and work under both drivers.
const (
	// LostGPU has fallen off the bus. It opens, and answers nothing.
	LostGPU Fault = "lost"
	// Uninitialised is a GPU whose initialisation fails, so that its node gives EIO.
	Uninitialised Fault = "uninitialised"
	// Drained is a GPU that `nvidia-smi drain` keeps from new clients.
	Drained       Fault = "drained"
	NotPersistent Fault = "not_persistent"
	excludedGPU   Fault = "excluded"
)

// These work under both drivers too.
const (
	InitDelay   Fault = "delay_ms"     // milliseconds
	Crash       Fault = "crash"        // 1: a segmentation fault as NVML starts
	FabricState Fault = "fabric_state" // NVML's number, on every GPU
)

// Only our own NVML has these.
const (
	NeedsReset     Fault = "needs_reset"     // the index of a GPU whose recovery action is a reset
	RecoveryAction Fault = "recovery_action" // NVML's number, on every GPU
	Brand          Fault = "brand"           // NVML's number, in place of Tesla's
)

// Values of faults.
const (
	GeForce           = 5
	NotSupported      = 3
	FabricInProgress  = 2
	FabricCompleted   = 3
	RecoverIMEXDomain = 5
)

// FailingCall is the fault that makes a function of our own NVML return the fault's value.
func FailingCall(symbol string) Fault {
	return Fault(symbol)
}

// Set makes the fault occur, in running processes too.
func (f Fault) Set(value int) error {
	return setState(string(f), value)
}

// Clear ends the fault.
func (f Fault) Clear() error {
	return os.Remove(stateDir + "/" + string(f))
}

// value returns -1 if the fault is not set.
func (f Fault) value() int {
	content, _ := os.ReadFile(stateDir + "/" + string(f))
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

// replaceState never lets a running NVML see a file half written.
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

// MemoryLimits returns a line "UUID cgroup soft hard" for each limit that was set.
func MemoryLimits() string {
	log, _ := os.ReadFile(stateDir + "/limits")
	return string(log)
}

// Unsupported lists, a line each, what the stand-in for the module was asked and does not know.
func Unsupported() string {
	log, _ := os.ReadFile(stateDir + "/unsupported")
	return string(log)
}
