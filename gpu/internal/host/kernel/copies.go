package kernel

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/moby/sys/atomicwriter"
)

// StateDir holds the probe's results. A reboot should empty it.
const StateDir = "/run/containerd-shim-nvidia"

// These files cannot change while the module is loaded, but each read takes the driver's
// power management lock. So the probe copies them to StateDir, and a start reads the copies.
const (
	paramsFile    = driverDir + "/params"
	migMinorsFile = "proc/driver/nvidia-caps/mig-minors"
	// A capability's file exists only as long as its MIG instance, but the minor and the mode in
	// the file depend only on its name.
	capabilitiesDir = driverDir + "/capabilities"
)

// copyOf returns the path of a file's copy.
func copyOf(file string) string {
	if name, found := strings.CutPrefix(file, capabilitiesDir); found {
		return path.Join(StateDir, "capabilities", name)
	}
	return path.Join(StateDir, path.Base(file))
}

// copyHeader returns the first line of a copy, which names the current load of the module. A copy
// with another first line is out of date.
func (r Root) copyHeader() (header string, known bool) {
	load := r.ModuleLoad()
	return fmt.Sprintf("Module load: %d\n", load), load != 0
}

// CopyConstantFiles copies the files that cannot change while the module is loaded to StateDir.
func (r Root) CopyConstantFiles() error {
	header, _ := r.copyHeader()
	files := []string{paramsFile, migMinorsFile, path.Join(capabilitiesDir, MIGConfig), path.Join(capabilitiesDir, MIGMonitor)}
	for _, instance := range r.MIGInstances() {
		files = append(files, path.Join(capabilitiesDir, instance, "access"))
	}
	var errs []error
	for _, file := range files {
		text, err := r.read(file)
		if err == nil {
			err = os.MkdirAll(r.path(path.Dir(copyOf(file))), 0o755)
		}
		if err == nil {
			err = atomicwriter.WriteFile(r.path(copyOf(file)), []byte(header+text), 0o644)
		}
		// A missing file is no error: a driver without MIG has only params, and a MIG instance
		// can be destroyed at any time.
		if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// readConstant reads a file's copy. If no probe has made one since the module was loaded, it
// reads the original.
func (r Root) readConstant(file string) (string, error) {
	if header, known := r.copyHeader(); known {
		content, _ := r.read(copyOf(file))
		if text, current := strings.CutPrefix(content, header); current {
			return text, nil
		}
	}
	return r.read(file)
}
