// Package install registers the runtime with containerd, and takes that back.
//
// Nothing is written until containerd itself has read the new config, and has shown
// that it differs from the old one by our handler alone.
package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/aymanbagabas/go-udiff"
	"golang.org/x/sys/unix"
)

// Change is what happens to one path.
type Change struct {
	Path string `json:"path"`
	// Action is "create", "edit", "remove" or "link".
	Action string `json:"action"`
	// Diff is unified. A link has none.
	Diff string `json:"diff,omitempty"`

	before, after *string // nil for no file
	linkTarget    string
}

// Plan is what Install or Uninstall would do.
type Plan struct {
	Changes []Change `json:"changes"`
	// Notes are for the person who asked.
	Notes []string `json:"notes,omitempty"`
	// Restart is the command that makes the changes take effect, if they need one.
	Restart []string `json:"restart,omitempty"`

	// record is as it will be afterwards.
	record record
	// undoing is set for Uninstall.
	undoing, endsCDI bool
}

func (p *Plan) note(format string, args ...any) {
	p.Notes = append(p.Notes, fmt.Sprintf(format, args...))
}

// change plans to give the file new content, and reports whether that differs.
func (p *Plan) change(path string, before, after *string) bool {
	action := "edit"
	switch {
	case (before == nil) == (after == nil) && orEmpty(before) == orEmpty(after):
		return false
	case before == nil:
		action = "create"
	case after == nil:
		action = "remove"
	}
	p.Changes = append(p.Changes, Change{Path: path, Action: action, Diff: udiff.Unified(path, path, orEmpty(before), orEmpty(after)), before: before, after: after})
	return true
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
		return nil, fmt.Errorf("%w: run this as root", err)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: it has to be a readable file", err)
	}
	return new(string(content)), nil
}

// Apply carries the plan out. The record grows first and shrinks last, so an
// interrupted run can always be undone.
func (p *Plan) Apply() error {
	if !p.undoing {
		if err := p.record.save(); err != nil {
			return err
		}
	}
	for _, change := range p.Changes {
		if err := change.apply(); err != nil {
			return fmt.Errorf("cannot %s %s (%w): make it writable, and run this again as root", change.Action, change.Path, err)
		}
	}
	if p.undoing {
		return p.record.save()
	}
	return nil
}

func (c Change) apply() error {
	if c.linkTarget != "" {
		return os.Symlink(c.linkTarget, c.Path)
	}
	if c.before != nil {
		if now, err := readFile(c.Path); err != nil || orEmpty(now) != *c.before {
			return errors.Join(errors.New("it has changed meanwhile"), err)
		}
	}
	if c.after == nil {
		return os.Remove(c.Path)
	}
	return replaceFile(c.Path, *c.after, 0o644)
}

// replaceFile is atomic. It writes through a link, and keeps an existing file's
// owner, mode and SELinux label.
func replaceFile(path, content string, newMode fs.FileMode) error {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), ".nvshim-")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	defer draft.Close()
	if info, err := os.Stat(path); err == nil {
		newMode = info.Mode().Perm()
		if stat, ok := info.Sys().(*syscall.Stat_t); ok {
			if err := draft.Chown(int(stat.Uid), int(stat.Gid)); err != nil {
				return err
			}
		}
		const label = "security.selinux"
		value := make([]byte, 256)
		if size, err := unix.Getxattr(path, label, value); err == nil {
			_ = unix.Fsetxattr(int(draft.Fd()), label, value[:size], 0)
		}
	}
	_, err = draft.WriteString(content)
	if err := errors.Join(err, draft.Chmod(newMode), draft.Sync()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}
