package install

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
)

const (
	recordPath   = "/var/lib/containerd-shim-nvidia/install.json"
	recordFormat = 1
)

// record is what installing has done to this host.
type record struct {
	Format int          `json:"format"`
	Files  []fileRecord `json:"files,omitempty"`
	// Links are the old names that we made.
	Links []string `json:"links,omitempty"`
	CDI   bool     `json:"cdi,omitempty"`
}

type fileRecord struct {
	Path string `json:"path"`
	// Config is the main file of the containerd that reads it.
	Config string `json:"config"`
	// Original is nil if there was no file.
	Original  *string `json:"original"`
	Installed string  `json:"installed"`
}

func loadRecord() (record, error) {
	content, err := readFile(recordPath)
	if content == nil {
		return record{Format: recordFormat}, err
	}
	var r record
	if json.Unmarshal([]byte(*content), &r) != nil || r.Format != recordFormat {
		return record{}, errors.New(recordPath + " is damaged or from a newer release: remove it, and the marks in containerd's config will do")
	}
	return r, nil
}

// without returns a file as it would be had we never edited it.
func (r record) without(path string, current *string) *string {
	i := slices.IndexFunc(r.Files, func(f fileRecord) bool { return f.Path == path })
	switch {
	case current == nil:
		return nil
	case i >= 0 && r.Files[i].Installed == *current:
		return r.Files[i].Original
	default:
		return new(unmark(*current))
	}
}

// read returns the files by path, as they are and as they would be without our edits.
func (r record) read(paths []string) (current, unedited map[string]*string, err error) {
	current, unedited = map[string]*string{}, map[string]*string{}
	for _, path := range paths {
		if current[path], err = readFile(path); err != nil {
			return nil, nil, err
		}
		unedited[path] = r.without(path, current[path])
	}
	return current, unedited, nil
}

func (r *record) add(file fileRecord) {
	r.Files = append(slices.DeleteFunc(r.Files, func(f fileRecord) bool { return f.Path == file.Path }), file)
}

func (r record) isEmpty() bool {
	return len(r.Files)+len(r.Links) == 0 && !r.CDI
}

func (r *record) forget(config string) {
	r.Files = slices.DeleteFunc(r.Files, func(f fileRecord) bool { return f.Config == config })
}

// save removes the file of an empty record.
func (r record) save() error {
	present, _ := readFile(recordPath)
	content, err := json.MarshalIndent(r, "", "  ")
	switch {
	case err != nil || orEmpty(present) == string(content) || (r.isEmpty() && present == nil):
	case r.isEmpty():
		err = os.Remove(recordPath)
	default:
		// containerd's config may hold registry passwords.
		err = replaceFile(recordPath, string(content), 0o600)
	}
	if err != nil {
		return fmt.Errorf("cannot record the installation (%w): run this as root", err)
	}
	return nil
}
