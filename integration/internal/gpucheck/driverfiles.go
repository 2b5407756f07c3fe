package gpucheck

import (
	"debug/elf"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
)

const (
	containerDriverRoot = "/run/nvidia/driver"
	maxManifestSize     = 64 << 10
)

// isDriverName reports whether a file's name marks it as part of the driver. Folders such as
// /usr/lib hold other files too.
var isDriverName = regexp.MustCompile(`nvidia|^lib(cuda|cudadebugger|nvcuvid|nvoptix)\.so|^nvoptix\.bin$|^nv-fabricmanager$|^(gsp|ucodes).*\.bin$`).MatchString

// driverSearch finds the driver's files by name. It shares no code with the product's
// search, so that it can show what the product misses.
type driverSearch struct {
	files  map[string]capture.File
	cached map[string]bool
}

func captureDriverFiles(s *step) ([]capture.File, error) {
	search := driverSearch{files: map[string]capture.File{}, cached: map[string]bool{}}
	folders := slices.Concat(filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")), filepath.SplitList(os.Getenv("PATH")))
	for _, path := range linkerCache(s) {
		search.cached[resolveFolder(path)] = true
		folders = append(folders, filepath.Dir(path))
	}
	for _, root := range []string{"", containerDriverRoot} {
		for _, pattern := range []string{
			"/usr/local", "/opt", "/home/kubernetes/bin", "/usr/bin", "/usr/sbin", "/usr/lib*", "/usr/lib*/vdpau", "/usr/lib/*-linux-gnu", "/usr/lib/*-linux-gnu/vdpau",
			"/usr/lib/*-linux-gnu/gbm", "/usr/lib*/xorg/modules/*", "/lib/firmware/nvidia/[0-9]*", "/usr/local/glibc/usr/lib", "/run/opengl-driver/lib",
			"/usr/share/nvidia", "/usr/share/vulkan/*", "/usr/share/glvnd/*", "/usr/share/egl/*", "/etc/vulkan/*", "/etc/glvnd/*", "/etc/OpenCL/vendors",
		} {
			folders = append(folders, glob(root+pattern)...)
		}
	}
	slices.Sort(folders)
	for _, folder := range slices.Compact(folders) {
		entries, _ := os.ReadDir(folder)
		for _, entry := range entries {
			// Skip /opt/nvidia, where NVIDIA's profilers install thousands of files.
			path := filepath.Join(folder, entry.Name())
			if filepath.IsAbs(path) && isDriverName(entry.Name()) && path != "/opt/nvidia" && entry.Name() != filepath.Base(node.Shim) {
				search.add(path)
			}
		}
	}

	files := slices.SortedFunc(maps.Values(search.files), func(a, b capture.File) int { return strings.Compare(a.Path, b.Path) })
	for _, file := range files {
		if file.SONAME == "libnvidia-ml.so.1" {
			s.tell(fmt.Sprintf("%s is on the mount %s, read-only: %t", file.Path, file.Mount, file.ReadOnly))
		}
	}
	return files, keepJSON(s, capture.DriverFilesEntry, files)
}

// linkerCache returns the library paths in the host's linker cache, or none if the host has
// no ldconfig.
func linkerCache(s *step) []string {
	program, err := exec.LookPath("ldconfig")
	if err != nil {
		program = "/sbin/ldconfig"
	}
	output, _ := s.run(program, "-p")
	var paths []string
	for line := range strings.Lines(output) {
		if _, path, found := strings.Cut(strings.TrimSpace(line), " => "); found {
			paths = append(paths, path)
		}
	}
	return paths
}

// resolveFolder resolves the symbolic links in every element of path except the last.
func resolveFolder(path string) string {
	folder, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return path
	}
	return filepath.Join(folder, filepath.Base(path))
}

// add records the file at path. It also records the target of a link, and the contents of a
// folder.
func (d driverSearch) add(path string) {
	path = resolveFolder(path)
	var stat unix.Stat_t
	_, seen := d.files[path]
	if seen || unix.Lstat(path, &stat) != nil {
		return
	}
	file := capture.File{Path: path, Access: accessOf(stat), Size: stat.Size, InLinkerCache: d.cached[path]}
	var next []string
	onMount := path
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		file.Type = capture.Regular
		file.SONAME, file.ELFClass = readELF(path)
		extension := filepath.Ext(path)
		isManifest := extension == ".json" || extension == ".icd"
		if isManifest && stat.Size <= maxManifestSize {
			content, _ := os.ReadFile(path)
			file.Content = string(content)
		}
	case unix.S_IFLNK:
		file.Type, onMount = capture.Link, filepath.Dir(path)
		file.Target, _ = os.Readlink(path)
		target := file.Target
		if !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(path), target)
		}
		// Follow a link to a folder only if that folder is the driver's. Otherwise the
		// search could end up listing the whole system.
		info, err := os.Stat(target)
		if err == nil && (!info.IsDir() || isDriverName(target)) {
			next = []string{target}
		}
	case unix.S_IFDIR:
		file.Type = capture.Folder
		next = glob(path + "/*")
	default:
		return
	}
	var filesystem unix.Statfs_t
	file.Mount = sandbox.MountPoint(onMount)
	file.ReadOnly = unix.Statfs(onMount, &filesystem) == nil && filesystem.Flags&unix.ST_RDONLY != 0
	d.files[path] = file
	for _, path := range next {
		d.add(path)
	}
}

// readELF returns zero values for a file that is not ELF.
func readELF(path string) (soname string, class int) {
	file, err := elf.Open(path)
	if err != nil {
		return "", 0
	}
	defer file.Close()
	if names, _ := file.DynString(elf.DT_SONAME); len(names) > 0 {
		soname = names[0]
	}
	return soname, map[elf.Class]int{elf.ELFCLASS32: 32, elf.ELFCLASS64: 64}[file.Class]
}
