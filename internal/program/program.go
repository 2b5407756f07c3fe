// Package program finds executables on the host.
package program

import (
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// UsualFolders returns the system's folders for programs. They are the PATH of a systemd service.
func UsualFolders() []string {
	return []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}
}

// All yields the absolute paths of the executables with the given name. It looks in the
// preferred folders, then on PATH, then in the system's usual folders, because engines and
// init systems may pass a PATH without sbin, or none at all. A name that is an absolute path
// is only checked.
func All(name string, preferred ...string) iter.Seq[string] {
	folders := slices.Concat(preferred, filepath.SplitList(os.Getenv("PATH")), UsualFolders())
	if filepath.IsAbs(name) {
		folders = []string{"/"}
	}
	return func(yield func(string) bool) {
		for _, folder := range folders {
			// A relative folder would be looked up in the working directory, which may be a bundle.
			if !filepath.IsAbs(folder) {
				continue
			}
			path, err := exec.LookPath(filepath.Join(folder, name))
			if err == nil && !yield(path) {
				return
			}
		}
	}
}

// Find returns the first path that All yields, or "" if there is none.
func Find(name string, preferred ...string) string {
	for path := range All(name, preferred...) {
		return path
	}
	return ""
}

// WithCRIOs returns the names of OCI runtimes, followed by the paths at which CRI-O's packages
// keep their own copies. Those are not on PATH, and a host with CRI-O often has no others.
func WithCRIOs(runtimes []string) []string {
	all := slices.Clone(runtimes)
	for _, name := range runtimes {
		if !filepath.IsAbs(name) {
			all = append(all, filepath.Join("/usr/libexec/crio", name))
		}
	}
	return all
}

// OwnFolder returns the folder of the running executable, or "" if that is unknown.
func OwnFolder() string {
	self, err := os.Executable()
	if err != nil {
		return ""
	}
	return filepath.Dir(self)
}
