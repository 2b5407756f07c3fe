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
)

// copyHeader begins a copy, and ties it to the present load of the module.
func (r Root) copyHeader() (header string, known bool) {
	load := r.ModuleLoad()
	return fmt.Sprintf("Module load: %d\n", load), load != 0
}

// CopyConstantFiles makes the copies that readConstant prefers.
func (r Root) CopyConstantFiles() error {
	header, _ := r.copyHeader()
	errs := []error{os.MkdirAll(r.path(StateDir), 0o755)}
	for _, file := range []string{paramsFile, migMinorsFile} {
		text, err := r.read(file)
		if err == nil {
			err = atomicwriter.WriteFile(r.path(StateDir, path.Base(file)), []byte(header+text), 0o644)
		}
		// A driver without MIG has no table of minors.
		if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// readConstant reads the file itself if no probe has copied it since the module was loaded.
func (r Root) readConstant(file string) (string, error) {
	if header, known := r.copyHeader(); known {
		content, _ := r.read(StateDir, path.Base(file))
		if text, current := strings.CutPrefix(content, header); current {
			return text, nil
		}
	}
	return r.read(file)
}
