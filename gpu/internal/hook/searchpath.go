package hook

import (
	"errors"
	"io/fs"
	"slices"
	"strings"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/linker/platform"
)

const (
	dropInFolder = "/etc/ld.so.conf.d"
	// The name sorts before the 00-*.conf that NVIDIA's toolkit leaves, so that the
	// host's driver wins over any copy in the image.
	dropInPath = dropInFolder + "/0-nvidia-host.conf"

	muslLoader = "/lib/ld-musl-" + platform.Arch + ".so.1"
	muslPath   = "/etc/ld-musl-" + platform.Arch + ".path"
	// muslDefault lists the folders that musl searches if there is no path file.
	muslDefault = "/lib:/usr/local/lib:/usr/lib"
)

// searchPath returns the library folders that the loader must search before the image's own.
func (m *image) searchPath() []string {
	if m.compat.Library != "" {
		return []string{compatFolder, driver.Library.Folder()}
	}
	return []string{driver.Library.Folder()}
}

// writeDropIn adds our folders to ldconfig's configuration, so that their libraries stay
// first in the cache if someone runs ldconfig later.
func (m *image) writeDropIn() error {
	folders := m.searchPath()
	if slices.ContainsFunc(m.plan.Files, func(f driver.File) bool { return f.Kind == driver.Library32 }) {
		folders = append(folders, driver.Library32.Folder())
	}
	if err := m.writeFile(dropInPath, []byte(strings.Join(folders, "\n")+"\n")); err != nil {
		return err
	}
	if _, err := m.root.Stat(confPath); !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return m.writeFile(confPath, []byte("include "+dropInFolder+"/*.conf\n"))
}

// writeMuslPath puts our folders first in musl's path file. musl has no linker cache.
func (m *image) writeMuslPath() error {
	if !m.exists(muslLoader) {
		return nil
	}
	content, _, err := m.root.ReadFile(muslPath, maxConfSize)
	if errors.Is(err, fs.ErrNotExist) {
		content, err = []byte(muslDefault), nil
	}
	if err != nil {
		return err
	}
	folders := m.searchPath()
	for folder := range strings.FieldsFuncSeq(string(content), func(r rune) bool { return r == ':' || r == '\n' }) {
		if !m.isFromEarlierRun(folder + "/") {
			folders = append(folders, folder)
		}
	}
	return m.writeFile(muslPath, []byte(strings.Join(folders, "\n")+"\n"))
}
