package doctor

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"nvshim/cmd/internal/install"
	"nvshim/cmd/internal/systemd"
	"nvshim/gpu/cdi"
	"nvshim/internal/problem"
)

// cdiFolders is the setting with which Podman, nerdctl and CRI-O choose where to look for CDI files.
type cdiFolders struct {
	// Folders is nil if the engine reads the usual ones.
	Folders []string `toml:"cdi_spec_dirs"`
}

// readTOML decodes each file that exists into config, so that a later file overrides an earlier one.
func readTOML[Config podmanConfig | cdiFolders | crioFile](config *Config, paths ...string) error {
	for _, path := range paths {
		content, _ := os.ReadFile(path)
		if err := toml.Unmarshal(content, config); err != nil {
			return problem.Causef("cannot read %s (%w)", path, err).Remedyf("repair that file")
		}
	}
	return nil
}

// reachesGPUs fails unless the engine finds a CDI file for the GPUs, and will still find it after a reboot.
func (c cdiFolders) reachesGPUs() error {
	files := cdi.Installed()
	if len(files) == 0 {
		return problem.Causef("there is no CDI file for %s", cdi.Kind).Remedyf("run nvshim install --cdi")
	}
	path := files[len(files)-1].Path
	isItsFolder := func(folder string) bool {
		return strings.TrimPrefix(filepath.Clean(folder), "/var") == strings.TrimPrefix(filepath.Dir(path), "/var")
	}
	if c.Folders != nil && !slices.ContainsFunc(c.Folders, isItsFolder) {
		return problem.Causef("cdi_spec_dirs leaves out the folder of %s", path).Remedyf("add %s to that setting", filepath.Dir(path))
	}
	if path == install.CDIFile && systemd.IsRunning() && !systemd.IsEnabled(install.CDIUnit) {
		return problem.Causef("%s lasts only until the next boot", path).Remedyf("run systemctl enable --now %s", install.CDIUnit)
	}
	return nil
}
