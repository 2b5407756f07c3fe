package install

import (
	"encoding/json"
	"os"
	"slices"

	"nvshim/internal/problem"
)

const (
	statePath   = "/var/lib/containerd-shim-nvidia/install.json"
	stateFormat = 1
)

// state lists what `nvshim install` has changed on this host, so that it can be undone.
type state struct {
	// path is where the state is stored.
	path string

	Format int          `json:"format"`
	Files  []editedFile `json:"files,omitempty"`
	// Links are the links that --old-names created.
	Links []string `json:"links,omitempty"`
	CDI   bool     `json:"cdi,omitempty"`
	// Docker is kept apart, so that it can be undone alone.
	Docker *dockerState `json:"docker,omitempty"`
}

// dockerState is what --docker has changed.
type dockerState struct {
	// File is daemon.json. Its Config is empty.
	File editedFile `json:"file"`
	shared
}

// shared is what an installation has added that several engines may use.
type shared struct {
	Links []string `json:"links,omitempty"`
	// CDI means that it created CDIFile, and CDIUnit that it enabled the unit for that file.
	CDI     bool `json:"cdi,omitempty"`
	CDIUnit bool `json:"cdiUnit,omitempty"`
}

// editedFile is a config file, before and after the installation.
type editedFile struct {
	Path string `json:"path"`
	// Config is the main config file of the containerd that reads this file.
	Config string `json:"config"`
	// Original is nil if there was no file.
	Original  *string `json:"original"`
	Installed string  `json:"installed"`
}

func loadState(path string) (state, error) {
	content, err := readFile(path)
	if content == nil {
		return state{path: path, Format: stateFormat}, err
	}
	s := state{path: path}
	if json.Unmarshal([]byte(*content), &s) != nil || s.Format != stateFormat {
		return state{}, problem.Causef("%s is damaged or from a newer release", path).
			Remedyf("remove it, because nvshim uninstall can recognize its edits of the engines' configs without that file")
	}
	return s, nil
}

// unedited returns a file's content without our edits. It returns the stored original if
// nobody has changed the file since, and otherwise goes by the marks. Nil stands for no file.
func (s state) unedited(path string, current *string) *string {
	i := slices.IndexFunc(s.Files, func(f editedFile) bool { return f.Path == path })
	switch {
	case current == nil:
		return nil
	case i >= 0 && s.Files[i].Installed == *current:
		return s.Files[i].Original
	default:
		return new(unmark(*current))
	}
}

// read returns the content of each file by its path, both with and without our edits.
func (s state) read(paths []string) (current, unedited contents, err error) {
	current, unedited = contents{}, contents{}
	for _, path := range paths {
		current[path], err = readFile(path)
		if err != nil {
			return nil, nil, err
		}
		unedited[path] = s.unedited(path, current[path])
	}
	return current, unedited, nil
}

func (s *state) add(file editedFile) {
	s.Files = append(slices.DeleteFunc(s.Files, func(f editedFile) bool { return f.Path == file.Path }), file)
}

func (s state) isEmpty() bool {
	return len(s.Files)+len(s.Links) == 0 && !s.CDI && s.Docker == nil
}

// forget drops the files of the containerd with the given main config file.
func (s *state) forget(config string) {
	s.Files = slices.DeleteFunc(s.Files, func(f editedFile) bool { return f.Config == config })
}

// save writes the state, or removes its file if the state is empty.
func (s state) save() error {
	present, _ := readFile(s.path)
	content, err := json.MarshalIndent(s, "", "  ")
	switch {
	case err != nil || orEmpty(present) == string(content) || (s.isEmpty() && present == nil):
	case s.isEmpty():
		err = os.Remove(s.path)
	default:
		// Only root may read the copies, because containerd's config may hold registry passwords.
		err = replaceFile(s.path, string(content), 0o600)
	}
	if err != nil {
		return problem.Causef("cannot save the installation's state (%w)", err).Remedyf("run this as root")
	}
	return nil
}
