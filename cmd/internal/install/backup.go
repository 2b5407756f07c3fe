package install

import (
	"errors"
	"os"
)

// Backup holds what it takes to put the files of a ChangeSet back, together with the stored state.
// It can be stored as JSON, in a file that only root may read.
type Backup struct {
	Files []backedUpFile `json:"files"`
	// State is the content of the state's file, or nil if there was none.
	State *string `json:"state"`
}

// backedUpFile has nil for no file.
type backedUpFile struct {
	Path   string  `json:"path"`
	Before *string `json:"before"`
	After  *string `json:"after"`
}

// Backup must be called before Apply. It leaves links out.
func (s *ChangeSet) Backup() (Backup, error) {
	stored, err := readFile(statePath)
	backup := Backup{State: stored}
	for _, change := range s.Changes {
		if change.before != nil || change.after != nil {
			backup.Files = append(backup.Files, backedUpFile{Path: change.Path, Before: change.before, After: change.after})
		}
	}
	return backup, err
}

// Restore undoes as much of Apply as has happened, and can be repeated. It leaves a file alone that
// somebody else has changed since, and then keeps the newer state too, which lists that file.
func (b Backup) Restore() error {
	isComplete := true
	for _, file := range b.Files {
		now, err := readFile(file.Path)
		switch {
		case err != nil || sameContent(now, file.Before):
		case sameContent(now, file.After):
			err = putBack(file.Path, file.Before, 0o644)
		default:
			isComplete = false
		}
		if err != nil {
			return err
		}
	}
	if !isComplete {
		return nil
	}
	return putBack(statePath, b.State, 0o600)
}

func putBack(path string, content *string, newMode os.FileMode) error {
	if content != nil {
		return replaceFile(path, *content, newMode)
	}
	if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// HasChangedHost reports whether an Install has yet to be undone.
func HasChangedHost() bool {
	stored, err := loadState(statePath)
	return err != nil || !stored.isEmpty()
}
