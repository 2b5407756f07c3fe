package simgpu

import (
	"errors"
	"fmt"
	"os"
	"strconv"
)

// Fault is a way in which NVML behaves otherwise on the host.
type Fault string

// The faults, and what their values mean.
const (
	InitDelay     Fault = "delay_ms"       // milliseconds
	Crash         Fault = "crash"          // 1: a segmentation fault in init
	LostGPU       Fault = "lost"           // an index
	NeedsReset    Fault = "needs_reset"    // an index
	NotPersistent Fault = "not_persistent" // an index
	Brand         Fault = "brand"          // NVML's number, in place of Tesla's
)

// Values for Brand and for FailingCall.
const (
	GeForce      = 5
	NotSupported = 3
)

// FailingCall is the fault that makes an NVML function return the fault's value.
func FailingCall(symbol string) Fault {
	return Fault(symbol)
}

// Set makes the fault occur, in running processes too.
func (f Fault) Set(value int) error {
	return setControl(string(f), value)
}

// Clear ends the fault.
func (f Fault) Clear() error {
	return os.Remove(controlDir + "/" + string(f))
}

func setControl(name string, value int) error {
	return replaceControl(name, strconv.Itoa(value))
}

// replaceControl never lets a running NVML see a file half written.
func replaceControl(name, content string) error {
	path := controlDir + "/" + name
	return errors.Join(os.WriteFile(path+".new", []byte(content), 0o644), os.Rename(path+".new", path))
}

// RaiseXid sends an Xid event to the processes that listen for a GPU's.
func RaiseXid(index, xid int) error {
	file, err := os.OpenFile(controlDir+"/xids", os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(file, index, xid)
	return errors.Join(err, file.Close())
}

// Inits counts how often NVML was initialised on the host.
func Inits() int {
	log, _ := os.ReadFile(controlDir + "/inits")
	return len(log)
}

// MemoryLimits returns a line "UUID cgroup soft hard" for each limit that was set.
func MemoryLimits() string {
	log, _ := os.ReadFile(controlDir + "/limits")
	return string(log)
}
