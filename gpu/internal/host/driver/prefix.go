package driver

import (
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/linker/platform"
)

// A prefix is a folder that holds a driver of its own, in lib64, bin, share and the like.
// Nobody has told us to trust what is there, and the probe runs it as root, so a prefix is
// searched only as far as nobody but root can write to it.

// usualPrefixes are where cloud providers mount the driver.
func usualPrefixes() []string {
	return []string{"/usr/local/nvidia", "/home/kubernetes/bin/nvidia"}
}

// prefixOf returns the folder that a library folder such as /opt/nvidia/lib64 lies in.
// It returns "" for a folder of another name, and for the system's own.
func prefixOf(libraryFolder string) string {
	folder := strings.TrimSuffix(path.Clean(libraryFolder), "/"+platform.Triplet)
	prefix := path.Dir(folder)
	if base := path.Base(folder); (base != "lib" && base != "lib64") || prefix == "/" || prefix == "/usr" {
		return ""
	}
	return prefix
}

// addPrefixes adds the usual prefixes, and those of the folders in which libraries are
// sought already.
func (s *Search) addPrefixes(version string) {
	var prefixes []Place
	for _, folder := range usualPrefixes() {
		prefixes = append(prefixes, Place{Root: s.Root, Folder: folder})
	}
	for _, place := range s.Places[Library] {
		if prefix := (Place{Root: place.Root, Folder: prefixOf(place.Folder)}); prefix.Folder != "" && !slices.Contains(prefixes, prefix) && place.resolve(NVML+"."+version) != "" {
			prefixes = append(prefixes, prefix)
		}
	}
	for _, prefix := range prefixes {
		// Its stamp shows when it appears or is mounted over.
		s.watched = append(s.watched, path.Join(prefix.Root, prefix.Folder))
		if prefix.resolve("") == "" {
			continue
		}
		add := func(kind Kind, folders ...string) {
			for _, folder := range folders {
				s.Places[kind] = append(s.Places[kind], Place{Root: prefix.Root, Folder: path.Join(prefix.Folder, folder), RootOnly: true})
			}
		}
		add(Library, "lib64", "lib", "lib/"+platform.Triplet, "lib64/vdpau", "lib/vdpau")
		add(Library32, "lib32", "lib", "lib/"+platform.Triplet32)
		add(Tool, "bin", "sbin")
		add(Firmware, "firmware/nvidia/"+version, "lib/firmware/nvidia/"+version)
		add(Shared, sharedSubfolders("/share", "/etc", "/")...)
	}
}

// writableByOthers returns the first of file and the folders above it that someone other
// than root can change, or "".
func writableByOthers(file string) string {
	for ; ; file = path.Dir(file) {
		var stat unix.Stat_t
		if unix.Stat(file, &stat) != nil {
			return file
		}
		if othersWrite := stat.Uid != 0 || stat.Mode&0o022 != 0; othersWrite && !isReadOnlyFilesystem(stat.Dev) {
			return file
		}
		if file == "/" {
			return ""
		}
	}
}

// isReadOnlyFilesystem is false for a filesystem of which only some mounts are read-only,
// because it can be changed through the others. statfs does not tell the two apart.
func isReadOnlyFilesystem(device uint64) bool {
	mounts, _ := mountinfo.GetMounts(nil)
	return slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool {
		access, _, _ := strings.Cut(m.VFSOptions, ",")
		return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == device && access == "ro"
	})
}

// distrusted finds an NVML that the search has passed over, and the file or folder that
// is the reason.
func (s Search) distrusted(version string) (place Place, culprit string) {
	for _, place := range s.Places[Library] {
		if !place.RootOnly {
			continue
		}
		if culprit := place.whoElseWrites(place.lookUp(NVML + "." + version)); culprit != "" {
			return place, culprit
		}
	}
	return Place{}, ""
}

// whoElseWrites returns a file or folder through which someone other than root could replace
// the entry that lookUp has resolved. It returns "" if there is none, or if resolved is "".
func (p Place) whoElseWrites(resolved string) string {
	if resolved == "" {
		return ""
	}
	if culprit := writableByOthers(resolved); culprit != "" || p.Root != "/" {
		return culprit
	}
	return writableByOthers(p.Folder)
}
