package gpucheck

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/shell"
)

const (
	settingsDir = "/etc/containerd-shim-nvidia"
	viewsDir    = "/var/lib/containerd-shim-nvidia"
)

// way is a method of mounting the driver's files into a container.
type way string

const (
	withView      way = "view"
	perFileMounts way = "per-file mounts"
)

func wayOf(listing capture.Listing) way {
	if listing.Driver.View != "" {
		return withView
	}
	return perFileMounts
}

func (w way) other() way {
	if w == withView {
		return perFileMounts
	}
	return withView
}

// force makes the product use this way until undo is called. It only mounts over
// the product's folders, so the machine's own settings and views survive.
func (w way) force(s *step) (undo func(), err error) {
	if w == withView {
		undo, err = useCopyOfDriver(s)
	} else {
		undo, err = s.mount("tmpfs", viewsDir, unix.MS_NOEXEC, "mode=755")
	}
	if err == nil {
		err = w.verify(s)
	}
	if err != nil {
		undo()
	}
	return undo, err
}

func (w way) verify(s *step) error {
	if _, err := s.run("nvshim", "probe"); err != nil {
		return err
	}
	listing, _, err := list(s)
	if err != nil {
		return err
	}
	s.tell(fmt.Sprintf("%d files", listing.Driver.Files))
	if used := wayOf(listing); used != w {
		return fmt.Errorf("nvshim still uses %s: %s%s", used, listing.Driver.View, listing.Driver.WhyNoView)
	}
	return nil
}

// useCopyOfDriver makes a driver view possible on any host. A view consists of hard links,
// so this function copies the driver onto the same mount as the views.
func useCopyOfDriver(s *step) (undo func(), err error) {
	unmount, err := s.mount("tmpfs", viewsDir, 0, "mode=755")
	if err != nil {
		return unmount, err
	}
	const root = viewsDir + "/driver"
	var copies []string
	for _, path := range s.job.Findings.DriverFiles {
		if err := copyUnder(root, path); err != nil {
			return unmount, err
		}
		copies = append(copies, root+path)
	}
	restore, err := configure(s, settings{DriverRoot: root, SearchPaths: foldersOf(copies)})
	return func() {
		restore()
		unmount()
	}, err
}

// copyUnder copies a file or a link to the same path under root. The copy of a link points
// to the copy of the link's final target.
func copyUnder(root, path string) error {
	target, err := filepath.EvalSymlinks(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if target != path {
		relative, err := filepath.Rel(filepath.Dir(path), target)
		return errors.Join(err, shell.Link(root+path, relative))
	}
	source, err := os.Open(path)
	if err != nil {
		return err
	}
	defer source.Close()
	if err := os.MkdirAll(filepath.Dir(root+path), 0o755); err != nil {
		return err
	}
	duplicate, err := os.OpenFile(root+path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(duplicate, source)
	return errors.Join(err, duplicate.Close())
}

func foldersOf(files []string) []string {
	var folders []string
	for _, file := range files {
		folders = append(folders, filepath.Dir(file))
	}
	slices.Sort(folders)
	return slices.Compact(folders)
}

type settings struct {
	DriverRoot  string   `toml:"driver_root,omitempty"`
	SearchPaths []string `toml:"search_paths"`
}

// configure replaces the product's settings until restore is called.
func configure(s *step, values settings) (restore func(), err error) {
	restore, err = s.mount("tmpfs", settingsDir, 0, "mode=755")
	if err != nil {
		return restore, err
	}
	content, err := toml.Marshal(values)
	if err != nil {
		return restore, err
	}
	_, _ = fmt.Fprintf(&s.log, "settings:\n%s", content)
	return restore, os.WriteFile(settingsDir+"/config.toml", content, 0o644)
}
