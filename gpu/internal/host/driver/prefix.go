package driver

import (
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/linker/platform"
)

// A prefix is a folder that holds a whole driver, in subfolders such as lib64, bin and share.
// The operator has not told us to trust a prefix, and the probe runs its libraries as root. So
// the search accepts only those files in a prefix that nobody but root can replace.

// usualPrefixes are where cloud providers mount the driver.
func usualPrefixes() []string {
	return []string{"/usr/local/nvidia", "/home/kubernetes/bin/nvidia"}
}

// prefixOf returns the parent of a library folder: /opt/nvidia for /opt/nvidia/lib64. It returns
// "" if the folder is not named lib or lib64, or if it is one of the system's own.
func prefixOf(libraryFolder string) string {
	folder := strings.TrimSuffix(path.Clean(libraryFolder), "/"+platform.Triplet)
	prefix := path.Dir(folder)
	if base := path.Base(folder); (base != "lib" && base != "lib64") || prefix == "/" || prefix == "/usr" {
		return ""
	}
	return prefix
}

// addPrefixes adds the usual prefixes to the search, and the prefix of each library folder
// that is searched already and holds this version's NVML.
func (s *Search) addPrefixes(version string) {
	var prefixes []Place
	for _, folder := range usualPrefixes() {
		prefixes = append(prefixes, Place{Root: s.Root, Folder: folder})
	}
	for _, place := range s.Places[Library] {
		prefix := Place{Root: place.Root, Folder: prefixOf(place.Folder)}
		if prefix.Folder != "" && !slices.Contains(prefixes, prefix) && place.resolve(NVML+"."+version) != "" {
			prefixes = append(prefixes, prefix)
		}
	}
	rootOnly := newWriteCheck()
	for _, prefix := range prefixes {
		// Watching the prefix itself shows when it is created or mounted over.
		s.watched = append(s.watched, path.Join(prefix.Root, prefix.Folder))
		if prefix.resolve("") == "" {
			continue
		}
		add := func(kind Kind, folders ...string) {
			for _, folder := range folders {
				place := Place{Root: prefix.Root, Folder: path.Join(prefix.Folder, folder), rootOnly: rootOnly}
				s.Places[kind] = append(s.Places[kind], place)
			}
		}
		add(Library, "lib64", "lib", "lib/"+platform.Triplet, "lib64/vdpau", "lib/vdpau")
		add(Library32, "lib32", "lib", "lib/"+platform.Triplet32)
		add(Tool, "bin", "sbin")
		add(Firmware, "firmware/nvidia/"+version, "lib/firmware/nvidia/"+version)
		add(Shared, sharedSubfolders("/share", "/etc", "/")...)
	}
}

// writeCheck finds files that a user other than root can replace.
type writeCheck struct {
	// readOnlyDevices reads the mount table when it is first called, and never again.
	readOnlyDevices func() []uint64
}

func newWriteCheck() *writeCheck {
	return &writeCheck{readOnlyDevices: sync.OnceValue(readOnlyDevices)}
}

// writableByOthers checks file and each folder above it. It returns the first that a user
// other than root can change, or "" if there is none.
func (c *writeCheck) writableByOthers(file string) string {
	for ; ; file = path.Dir(file) {
		var stat unix.Stat_t
		if unix.Stat(file, &stat) != nil {
			return file
		}
		othersMayWrite := stat.Uid != 0 || stat.Mode&0o022 != 0
		if othersMayWrite && !slices.Contains(c.readOnlyDevices(), stat.Dev) {
			return file
		}
		if file == "/" {
			return ""
		}
	}
}

// readOnlyDevices returns the device numbers of the filesystems that are read-only as a whole.
// A read-only mount of a writable filesystem does not count, because its files can be changed
// through another mount. statfs cannot tell the two apart.
func readOnlyDevices() []uint64 {
	mounts, _ := mountinfo.GetMounts(nil)
	var devices []uint64
	for _, mount := range mounts {
		access, _, _ := strings.Cut(mount.VFSOptions, ",")
		if access == "ro" {
			devices = append(devices, unix.Mkdev(uint32(mount.Major), uint32(mount.Minor)))
		}
	}
	return devices
}

// untrustedNVML finds an NVML that the search has skipped because a user other than root can
// replace it. It also returns the file or folder that this user can write to.
func (s Search) untrustedNVML(version string) (place Place, writable string) {
	for _, place := range s.Places[Library] {
		if writable := place.untrustedPath(place.lookUp(NVML + "." + version)); writable != "" {
			return place, writable
		}
	}
	return Place{}, ""
}

// untrustedPath takes a result of lookUp, and returns a file or folder through which a user other
// than root could replace it. It returns "" if there is none, or if the place needs no such check.
func (p Place) untrustedPath(resolved string) string {
	if p.rootOnly == nil || resolved == "" {
		return ""
	}
	writable := p.rootOnly.writableByOthers(resolved)
	if writable != "" || p.Root != "/" {
		return writable
	}
	return p.rootOnly.writableByOthers(p.Folder)
}
