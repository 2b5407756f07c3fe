package driver

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/kernel"
)

// viewFormat is part of every view's path, so that releases which lay views
// out differently leave each other's alone.
const viewFormat = "v1"

// Views keeps drivers as folders of hard links, at
// <Dir>/<format>/<driver version>/<generation>.
//
// A view costs a container one mount in place of dozens, and its links keep
// the files alive when a package upgrade replaces them under a loaded module.
// Running containers have their view mounted, so a view never changes: new
// files make a new generation, and old generations last as long as the
// module's version does.
//
// The caller must keep other users of Dir out.
type Views struct {
	Dir    string
	Kernel kernel.Root
}

// Assemble returns the driver of the given version: what the search finds,
// completed by what the latest view still holds.
func (v Views) Assemble(version string, search Search) (Driver, error) {
	versionDir := filepath.Join(v.Dir, viewFormat, version)
	generation := latestGeneration(versionDir)
	latest := filepath.Join(versionDir, strconv.Itoa(generation))

	files := map[string]File{}
	err := v.checkUsable()
	if err == nil {
		files = viewSearch(latest).find(version)
	}
	changed := false
	for path, found := range search.find(version) {
		if kept, ok := files[path]; !ok || supersedes(found, kept, version) {
			files[path], changed = found, true
		}
	}

	driver := Driver{Version: version}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		driver.Files = append(driver.Files, files[path])
	}
	if driver.Library(NVML) == "" {
		return Driver{}, search.missingNVML(version)
	}

	view := latest
	if err == nil && (changed || !hasAliases(latest, driver.Files)) {
		view = filepath.Join(versionDir, strconv.Itoa(generation+1))
		err = build(view, driver.Files)
	}
	if err != nil {
		driver.WhyNoView = err.Error()
	} else {
		driver.View = view
		for i, f := range driver.Files {
			driver.Files[i].Source = filepath.Join(view, f.Path())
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
	search := Search{}
	for _, kind := range Kinds() {
		search[kind] = []string{filepath.Join(view, string(kind))}
	}
	return search
}

// latestGeneration returns 0 if there is none.
func latestGeneration(versionDir string) int {
	latest := 0
	for _, name := range namesIn(versionDir) {
		if generation, err := strconv.Atoi(name); err == nil {
			latest = max(latest, generation)
		}
	}
	return latest
}

// supersedes reports whether found is a reinstalled copy of kept. A tool's
// name carries no version, so its content has to tell that from an upgrade.
func supersedes(found, kept File, version string) bool {
	foundInfo, foundErr := os.Stat(found.Source)
	keptInfo, keptErr := os.Stat(kept.Source)
	if foundErr != nil || (keptErr == nil && os.SameFile(foundInfo, keptInfo)) {
		return false
	}
	if found.Kind != Tool {
		return true
	}
	content, err := os.ReadFile(found.Source)
	return err == nil && bytes.Contains(content, []byte(version))
}

func hasAliases(view string, files []File) bool {
	for _, f := range files {
		for _, alias := range f.Aliases {
			if _, err := os.Stat(filepath.Join(view, string(f.Kind), alias)); err != nil {
				return false
			}
		}
	}
	return true
}

func (v Views) checkUsable() error {
	if v.Kernel.SELinuxEnforcing() {
		return errors.New("SELinux is enforcing, and its policy keeps containers out of /var/lib")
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

// build makes the view appear whole or not at all.
func build(view string, files []File) error {
	draft := filepath.Join(filepath.Dir(view), "draft")
	// A probe that was killed may have left one.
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
