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

// StateDir holds what the probe has learnt. It should not outlive a reboot.
const StateDir = "/run/containerd-shim-nvidia"

// These files cannot change while the module is loaded, but each read takes the driver's
// power management lock. So the probe copies them to StateDir, and a start reads the copies.
const (
	paramsFile    = driverDir + "/params"
	migMinorsFile = "proc/driver/nvidia-caps/mig-minors"
	// A capability's file comes and goes, but the minor and mode in it follow from its name.
	capabilitiesDir = driverDir + "/capabilities"
)

// copyOf returns the path of a file's copy.
func copyOf(file string) string {
	if name, found := strings.CutPrefix(file, capabilitiesDir); found {
		return path.Join(StateDir, "capabilities", name)
	}
	return path.Join(StateDir, path.Base(file))
}

// copyHeader begins a copy, and ties it to the present load of the module.
func (r Root) copyHeader() (header string, known bool) {
	load := r.ModuleLoad()
	return fmt.Sprintf("Module load: %d\n", load), load != 0
}

// CopyConstantFiles makes the copies that readConstant prefers.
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

// readConstant reads the file itself if no probe has copied it since the module was loaded.
func (r Root) readConstant(file string) (string, error) {
	if header, known := r.copyHeader(); known {
		content, _ := r.read(copyOf(file))
		if text, current := strings.CutPrefix(content, header); current {
			return text, nil
		}
	}
	return r.read(file)
}
