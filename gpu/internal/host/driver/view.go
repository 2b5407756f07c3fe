package driver

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/kernel"
)

// viewFormat is part of every view's path, so that releases with different layouts do not touch
// each other's views.
const viewFormat = "v1"

// Views manages views. A view is a folder of hard links to a driver's files, at
// <Dir>/<format>/<driver version>/<generation>.
//
// With a view, a container needs one mount instead of dozens. The hard links also keep the files
// available when a package upgrade replaces them while the old module is still loaded. Running
// containers have their view mounted, so a view never changes. New files go into a new
// generation, and old generations are kept until a module of another version is loaded.
//
// The caller must make sure that nobody else changes Dir at the same time.
type Views struct {
	// Dir is "" for a caller that wants no view.
	Dir    string
	Kernel kernel.Root
}

// Assemble returns the driver of the given version, and builds a view of it if it can. The driver
// consists of the files that the search finds, and those that only the latest view still has.
func (v Views) Assemble(version string, search Search) (Driver, error) {
	versionDir := filepath.Join(v.Dir, viewFormat, version)
	generation := latestGeneration(versionDir)
	latest := filepath.Join(versionDir, strconv.Itoa(generation))

	files := fileSet{}
	err := v.checkUsable()
	if err == nil {
		files = viewSearch(latest).find(version)
	}
	_, other := search.OtherVersion(version)
	var foreign []string
	for identity, found := range search.find(version) {
		_, inView := files[identity]
		switch {
		case other == "" || found.belongsTo(version):
			files[identity] = found
		case inView:
			// The file on disk may belong to the upgrade, so keep the view's.
		case found.belongsTo(other):
			foreign = append(foreign, found.Name)
		default:
			files[identity] = found
		}
	}
	slices.Sort(foreign)
	files.writeManifests()

	driver := Driver{Version: version, Root: search.Root, Files: files.sorted(), ManagementFiles: search.findManagement(), Foreign: foreign}
	driver.StorePaths = storePaths(driver.Files)
	if driver.Library(NVML) == "" {
		return Driver{}, search.missingNVML(version)
	}

	view := latest
	if err == nil && !viewHas(latest, driver.Files) {
		view = filepath.Join(versionDir, strconv.Itoa(generation+1))
		err = build(view, driver.Files)
	}
	if err != nil {
		driver.WhyNoView = err.Error()
	} else {
		driver.View = view
		for i, f := range driver.Files {
			if f.Source != "" {
				driver.Files[i].Source = filepath.Join(view, f.Path())
			}
		}
	}
	return driver, nil
}

// Prune removes the views of all versions but the given one.
func (v Views) Prune(keep string) error {
	dir := filepath.Join(v.Dir, viewFormat)
	var errs []error
	for _, name := range namesIn(dir) {
		if name != keep {
			errs = append(errs, os.RemoveAll(filepath.Join(dir, name)))
		}
	}
	return errors.Join(errs...)
}

// ViewFolders returns the folders whose content makes up the driver's view.
func (d Driver) ViewFolders() []string {
	if d.View == "" {
		return nil
	}
	return viewSearch(d.View).Folders()
}

func viewSearch(view string) Search {
	search := Search{Root: "/", Places: map[Kind][]Place{}}
	for _, kind := range Kinds() {
		search.add(kind, "/", filepath.Join(view, string(kind)))
	}
	return search
}

// latestGeneration returns the number of a version's newest view, or 0 if there is none.
func latestGeneration(versionDir string) int {
	latest := 0
	for _, name := range namesIn(versionDir) {
		if generation, err := strconv.Atoi(name); err == nil {
			latest = max(latest, generation)
		}
	}
	return latest
}

// belongsTo reports whether the file is part of the given driver version. This matters while an
// upgrade has two versions on disk. If the file's name has no version, its content is searched
// for it.
func (f File) belongsTo(version string) bool {
	if f.Kind == Firmware || f.hasVersion(version) {
		return true
	}
	// A manifest's content is no evidence, because it may name another version's library.
	// Manifests are rewritten anyway.
	if f.Kind == Shared && f.Name != optixData {
		return false
	}
	content, err := os.ReadFile(f.Source)
	return err == nil && bytes.Contains(content, []byte(version))
}

// viewHas reports whether the view has all the files already.
func viewHas(view string, files []File) bool {
	for _, f := range files {
		if f.Content != "" {
			content, _ := os.ReadFile(filepath.Join(view, f.Path()))
			if string(content) != f.Content {
				return false
			}
			continue
		}
		source, sourceErr := os.Stat(f.Source)
		for _, name := range f.Names() {
			present, err := os.Stat(filepath.Join(view, string(f.Kind), name))
			if err != nil || sourceErr != nil || !os.SameFile(source, present) {
				return false
			}
		}
	}
	return true
}

func (v Views) checkUsable() error {
	if v.Dir == "" {
		return errors.New("only root can build a view")
	}
	if v.Kernel.SELinuxEnabled() {
		return v.selinuxReason()
	}
	if err := os.MkdirAll(v.Dir, 0o755); err != nil {
		return err
	}
	var filesystem unix.Statfs_t
	if err := unix.Statfs(v.Dir, &filesystem); err != nil {
		return fmt.Errorf("statfs %s: %w", v.Dir, err)
	}
	if filesystem.Flags&unix.ST_NOEXEC != 0 {
		return fmt.Errorf("%s is mounted noexec", v.Dir)
	}
	return nil
}

// selinuxReason says why a host with SELinux has no view, even in permissive mode. Containers may
// not read what has the label of Dir, so they would lose their driver when the mode changes. And a
// hard link shares its label with the host's file, so restorecon would give the driver that label.
func (v Views) selinuxReason() error {
	const reason = "SELinux is enabled, and its policy keeps containers out of /var/lib"
	// A running container or a CDI file may still need an earlier view, so it is not removed here.
	if dir := filepath.Join(v.Dir, viewFormat); len(namesIn(dir)) > 0 {
		return fmt.Errorf("%s; delete %s when no container uses it, because relabelling it would relabel the driver", reason, dir)
	}
	return errors.New(reason)
}

// build creates a view atomically, by filling a draft folder and renaming it.
func build(view string, files []File) error {
	draft := filepath.Join(filepath.Dir(view), "draft")
	// A probe that was killed may have left a draft behind.
	if err := os.RemoveAll(draft); err != nil {
		return err
	}
	defer os.RemoveAll(draft)

	for _, kind := range Kinds() {
		if err := os.MkdirAll(filepath.Join(draft, string(kind)), 0o755); err != nil {
			return err
		}
	}
	for _, f := range files {
		if f.Content != "" {
			if err := os.WriteFile(filepath.Join(draft, f.Path()), []byte(f.Content), 0o644); err != nil {
				return err
			}
			continue
		}
		err := os.Link(f.Source, filepath.Join(draft, f.Path()))
		if errors.Is(err, unix.EXDEV) {
			return fmt.Errorf("%s and %s are on different mounts", f.Source, filepath.Dir(view))
		}
		if err != nil {
			return err
		}
		for _, alias := range f.Aliases {
			if err := os.Symlink(f.Name, filepath.Join(draft, string(f.Kind), alias)); err != nil {
				return err
			}
		}
	}
	return os.Rename(draft, view)
}
