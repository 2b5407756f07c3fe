package hook

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/rootfs"
)

const profilePath = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"

// image is one run of the hook on one root filesystem.
type image struct {
	root *rootfs.Root
	plan hookargs.Plan
	// process is the container's folder in /proc. If it is empty, files belong to our own user.
	process string
	compat  Compat
	// driverHostPath is where this process sees the container's driver folder.
	driverHostPath string
	// earlierDropIn is the content of the file at dropInPath before this run. Only an image
	// that was saved from a GPU container has that file.
	earlierDropIn string
	warnings      []error
}

// install makes all of the hook's changes to the image.
func (m *image) install() error {
	if m.process != "" {
		if err := writeAsRootOf(m.process); err != nil {
			return err
		}
	}
	if m.plan.FillFolder {
		if err := m.fillFolder(); err != nil {
			return err
		}
	}
	var err error
	m.driverHostPath, err = m.root.HostPath(driver.Folder)
	if err != nil {
		return err
	}
	earlier, _, _ := m.root.ReadFile(dropInPath, maxConfSize)
	m.earlierDropIn = string(earlier)
	m.compat = chooseCompat(m.root, m.plan)

	// Merge the cache before making the links, which make their folder look newer than the cache.
	cache, err := m.mergedCache()
	if err != nil {
		return err
	}
	manifests := m.planManifests()
	for _, link := range manifests.surplus {
		// Another container with the same root may have removed it.
		if err := m.remove(link); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for _, links := range m.links(manifests) {
		if err := m.warnIfBlocked(m.place(links)); err != nil {
			return err
		}
	}
	writeCache := func() error { return m.writeFile(cachePath, cache.Marshal()) }
	for _, step := range []func() error{m.writeMuslPath, m.writeDropIn, writeCache, m.linkDRM, m.writeProfile} {
		if err := m.warnIfBlocked(step()); err != nil {
			return err
		}
	}
	return nil
}

// warnIfBlocked turns two errors into warnings: a volume in the way, and a file where a
// folder should be. Either blocks one step, but the others can still be done.
func (m *image) warnIfBlocked(err error) error {
	if errors.Is(err, rootfs.ErrVolume) || errors.Is(err, unix.ENOTDIR) {
		m.warnings = append(m.warnings, err)
		return nil
	}
	return err
}

// fillFolder adds the links and manifests to a driver folder whose files were mounted one by one.
func (m *image) fillFolder() error {
	folder, err := m.root.OwnMount(driver.Folder)
	if err != nil {
		return err
	}
	defer folder.Close()
	for _, f := range m.plan.Files {
		if f.Content == "" && len(f.Aliases) == 0 {
			continue
		}
		if err := addToFolder(folder, f); err != nil {
			return err
		}
	}
	return nil
}

func addToFolder(folder *rootfs.Root, f driver.File) error {
	dir, err := folder.MakeDir("/" + string(f.Kind))
	if err != nil {
		return err
	}
	defer dir.Close()
	if f.Content != "" {
		return dir.WriteFile(f.Name, []byte(f.Content))
	}
	for _, alias := range f.Aliases {
		err = errors.Join(err, dir.Link(alias, f.Name))
	}
	return err
}

// linkDRM makes the links in /dev/dri/by-path, as udev does on the host.
func (m *image) linkDRM() error {
	if len(m.plan.DRMLinks) == 0 {
		return nil
	}
	dev, err := m.root.OwnMount("/dev")
	if err != nil {
		return err
	}
	defer dev.Close()
	dir, err := dev.MakeDir("/dri/by-path")
	if err != nil {
		return err
	}
	defer dir.Close()
	for _, link := range m.plan.DRMLinks {
		name, node, _ := strings.Cut(link, "/")
		if err := dir.Link(name, "../"+node); err != nil {
			return err
		}
	}
	return nil
}

// writeProfile keeps EGL and Vulkan from listing GPUs that they could not open.
// The driver's format is JSON with bare hex numbers.
func (m *image) writeProfile() error {
	if m.plan.EGLMask == "" {
		return nil
	}
	const format = `{"profiles":[{"name":"_container_","settings":["EGLVisibleDGPUDevices",%s]}],` +
		`"rules":[{"pattern":[],"profile":"_container_"}]}` + "\n"
	return m.writeFile(profilePath, fmt.Appendf(nil, format, m.plan.EGLMask))
}

func (m *image) writeFile(file string, content []byte) error {
	dir, err := m.root.MakeDir(path.Dir(file))
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.WriteFile(path.Base(file), content)
}

func (m *image) exists(file string) bool {
	_, err := m.root.Stat(file)
	return err == nil
}
