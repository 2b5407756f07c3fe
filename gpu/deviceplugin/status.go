package deviceplugin

import (
	"errors"
	"fmt"
	"maps"
	"reflect"

	"nvshim/gpu/internal/monitor"
	"nvshim/internal/fileid"
	"nvshim/internal/pluginstatus"
)

// statusWriter keeps Config.StatusFile equal to the current status.
type statusWriter struct {
	path string
	// The maps in current are replaced and never changed, because written shares them.
	current, written pluginstatus.Status
	// file identifies the file as it was written, so that a removed one is written again.
	file fileid.ID
}

func (w *statusWriter) write() error {
	if w.path == "" {
		return nil
	}
	if w.file != (fileid.ID{}) && w.file == fileid.Of(w.path) && reflect.DeepEqual(w.current, w.written) {
		return nil
	}
	if err := pluginstatus.Write(w.path, w.current); err != nil {
		return fmt.Errorf("cannot write the status file %s: %w", w.path, rootCause(err))
	}
	w.written, w.file = w.current, fileid.Of(w.path)
	return nil
}

// rootCause leaves out the name of the temporary file, which would make the error of each attempt
// look new to the log.
func rootCause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}

// unhealthyIn returns the value of Status.Unhealthy.
func unhealthyIn(state monitor.State, healthFile string) map[string]string {
	reasons := map[string]string{}
	maps.Copy(reasons, state.Faults)
	for _, gpu := range state.Unidentified() {
		reasons[gpu.BusID] = gpu.Fault
	}
	// A state has no faults until a probe has succeeded, but the stored ones are not over.
	if state.Inventory == nil {
		outages, _ := monitor.Outages(healthFile)
		for _, outage := range outages {
			reasons[outage.UUID] = outage.Reason
		}
	}
	return reasons
}
