package hook

import (
	"errors"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/driver"
	"nvshim/gpu/internal/platform"
	"nvshim/gpu/internal/rootfs"
)

const (
	dropInFolder = "/etc/ld.so.conf.d"
	// The name sorts early, so that the host's driver wins over a copy in the
	// image. The folder it lists holds nothing but the driver.
	dropInName = "00-nvidia-host.conf"
)

// image is one run of the hook on one root filesystem.
type image struct {
	root     *rootfs.Root
	plan     Plan
	warnings []error
}

func (m *image) install() error {
	if m.plan.MakeAliases {
		if err := m.makeAliases(); err != nil {
			return err
		}
	}
	// This comes before the links, which make their folder look newer than the
	// cache.
	cache, err := m.mergedCache()
	if err != nil {
		return err
	}
	_, err = m.root.Stat(path.Join(dropInFolder, dropInName))
	ranBefore := err == nil

	folders := map[driver.Kind]string{
		driver.Library:  m.libraryFolder(),
		driver.Tool:     "/usr/bin",
		driver.Firmware: driver.FirmwareFolder(m.plan.DriverVersion),
	}
	for _, kind := range driver.Kinds() {
		if err := m.skipObstacle(m.link(kind, folders[kind], ranBefore)); err != nil {
			return err
		}
	}
	// The drop-in keeps our entries first when someone runs ldconfig later.
	if err := m.skipObstacle(m.writeFile(dropInFolder, dropInName, []byte(driver.Library.Folder()+"\n"))); err != nil {
		return err
	}
	return m.skipObstacle(m.writeFile(path.Dir(cachePath), path.Base(cachePath), cache.Marshal()))
}

// skipObstacle turns into a warning what rules out one step but not the others: a
// volume, or a file where a folder should be.
func (m *image) skipObstacle(err error) error {
	if errors.Is(err, rootfs.ErrVolume) || errors.Is(err, unix.ENOTDIR) {
		m.warnings = append(m.warnings, err)
		return nil
	}
	return err
}

// makeAliases is the one write outside the root's own mount. The tmpfs that it
// goes to was mounted for this purpose.
func (m *image) makeAliases() error {
	tmpfs, err := m.root.Mount(driver.Folder)
	if err != nil {
		return err
	}
	defer tmpfs.Close()
	dir, err := tmpfs.MakeDir("/" + string(driver.Library))
	if err != nil {
		return err
	}
	defer dir.Close()
	for _, f := range m.plan.Files {
		for _, alias := range f.Aliases {
			if err := dir.Link(alias, f.Name); err != nil {
				return err
			}
		}
	}
	return nil
}

// libraryFolder returns a folder that the image's loader and linker search
// without being told to.
func (m *image) libraryFolder() string {
	for _, folder := range []string{"/usr/lib/" + platform.Triplet, "/usr/lib64"} {
		if info, err := m.root.Stat(folder); err == nil && info.IsDir() {
			return folder
		}
	}
	return "/usr/lib"
}

// names returns every name that the driver folder has for files of a kind.
func (m *image) names(kind driver.Kind) []string {
	var names []string
	for _, f := range m.plan.Files {
		if f.Kind == kind {
			names = append(append(names, f.Name), f.Aliases...)
		}
	}
	return names
}

// link makes the driver's files of one kind appear in folder. With prune, it
// also removes the links that a run under another driver left there.
func (m *image) link(kind driver.Kind, folder string, prune bool) error {
	names := m.names(kind)
	if len(names) == 0 {
		return nil
	}
	dir, err := m.root.MakeDir(folder)
	if err != nil {
		return err
	}
	defer dir.Close()
	towardsDriver, err := m.root.RelativePath(dir, kind.Folder())
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := m.skipObstacle(dir.Link(name, path.Join(towardsDriver, name))); err != nil {
			return err
		}
	}
	if !prune {
		return nil
	}

	present, err := m.root.Names(folder)
	if err != nil {
		return err
	}
	for _, name := range present {
		if !slices.Contains(names, name) && dir.LinkTarget(name) == path.Join(towardsDriver, name) {
			if err := m.skipObstacle(dir.Remove(name)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *image) writeFile(folder, name string, content []byte) error {
	dir, err := m.root.MakeDir(folder)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.WriteFile(name, content)
}

func inDriverFolder(file string) bool {
	return strings.HasPrefix(file, driver.Folder+"/")
}
