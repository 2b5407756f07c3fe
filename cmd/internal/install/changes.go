// Package install registers the runtime with containerd or Docker, and undoes that.
//
// Nothing is written until containerd itself has read the new config, and its dump has shown that
// only our handlers have changed, and nothing that containerd tells kubelet. Likewise, dockerd
// validates its new config first, if it is recent enough to offer that.
package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/aymanbagabas/go-udiff"
	"golang.org/x/sys/unix"

	"nvshim/internal/problem"
)

// Change is what happens to one path.
type Change struct {
	Path string `json:"path"`
	// Action is "create", "edit", "remove" or "link".
	Action string `json:"action"`
	// Diff is a unified diff. It is empty for a link.
	Diff string `json:"diff,omitempty"`

	before, after *string // nil for no file
	linkTarget    string
}

// ChangeSet is what Install or Uninstall would do.
type ChangeSet struct {
	Changes []Change `json:"changes"`
	// Notes are sentences to show to the user.
	Notes []string `json:"notes,omitempty"`
	// Restart is the command that makes the changes take effect, if they need one.
	Restart []string `json:"restart,omitempty"`

	// state is what the stored state will be after the changes.
	state                                state
	isUninstall, writesCDI, stopsCDIUnit bool
	unfinished                           error
}

// WritesCDI reports whether the changes rely on CDIFile, which a unit then has to keep current.
func (s *ChangeSet) WritesCDI() bool {
	return s.writesCDI
}

// StopsCDIUnit reports whether the changes undo an installation that enabled CDIUnit.
func (s *ChangeSet) StopsCDIUnit() bool {
	return s.stopsCDIUnit
}

// Unfinished returns the reason why the changes leave a part of the work undone, or nil.
func (s *ChangeSet) Unfinished() error {
	return s.unfinished
}

// restart adds a unit to the restart command.
func (s *ChangeSet) restart(unit string) {
	if s.Restart == nil {
		s.Restart = []string{"systemctl", "restart"}
	}
	if !slices.Contains(s.Restart, unit) {
		s.Restart = append(s.Restart, unit)
	}
}

func (s *ChangeSet) note(format string, args ...any) {
	s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
}

// change adds a change of the file's content, and reports whether one was needed.
func (s *ChangeSet) change(path string, before, after *string) bool {
	action := "edit"
	switch {
	case sameContent(before, after):
		return false
	case before == nil:
		action = "create"
	case after == nil:
		action = "remove"
	}
	diff := udiff.Unified(path, path, orEmpty(before), orEmpty(after))
	s.Changes = append(s.Changes, Change{Path: path, Action: action, Diff: diff, before: before, after: after})
	return true
}

func sameContent(a, b *string) bool {
	return (a == nil) == (b == nil) && orEmpty(a) == orEmpty(b)
}

func orEmpty(text *string) string {
	if text == nil {
		return ""
	}
	return *text
}

// readFile returns nil for a missing file.
func readFile(path string) (*string, error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if errors.Is(err, fs.ErrPermission) {
		return nil, problem.Causef("%w", err).Remedyf("run this as root")
	}
	if err != nil {
		return nil, problem.Causef("%w", err).Remedyf("make it a readable file")
	}
	return new(string(content)), nil
}

// Apply makes the changes. An install saves the state before them and an uninstall after
// them, so that an interrupted run can always be undone.
func (s *ChangeSet) Apply() error {
	if !s.isUninstall {
		if err := s.state.save(); err != nil {
			return err
		}
	}
	for _, change := range s.Changes {
		if err := change.apply(); err != nil {
			return problem.Causef("cannot %s %s (%w)", change.Action, change.Path, err).Remedyf("make it writable, and run this again as root")
		}
	}
	if s.isUninstall {
		return s.state.save()
	}
	return nil
}

func (c Change) apply() error {
	if c.linkTarget != "" {
		return os.Symlink(c.linkTarget, c.Path)
	}
	if c.before != nil {
		now, err := readFile(c.Path)
		if err != nil {
			return err
		}
		if orEmpty(now) != *c.before {
			return errors.New("another program has just changed it")
		}
	}
	if c.after == nil {
		return os.Remove(c.Path)
	}
	return replaceFile(c.Path, *c.after, 0o644)
}

// replaceFile writes a file atomically. It follows a link, and keeps the owner, mode and
// SELinux label of an existing file.
func replaceFile(path, content string, newMode fs.FileMode) error {
	resolved, err := filepath.EvalSymlinks(path)
	if err == nil {
		path = resolved
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	temp, err := os.CreateTemp(filepath.Dir(path), ".nvshim-")
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	defer temp.Close()
	var stat unix.Stat_t
	if unix.Stat(path, &stat) == nil {
		newMode = fs.FileMode(stat.Mode).Perm()
		if err := temp.Chown(int(stat.Uid), int(stat.Gid)); err != nil {
			return err
		}
		const label = "security.selinux"
		value := make([]byte, 256)
		size, err := unix.Getxattr(path, label, value)
		if err == nil {
			_ = unix.Fsetxattr(int(temp.Fd()), label, value[:size], 0)
		}
	}
	_, err = temp.WriteString(content)
	if err := errors.Join(err, temp.Chmod(newMode), temp.Sync()); err != nil {
		return err
	}
	return os.Rename(temp.Name(), path)
}
