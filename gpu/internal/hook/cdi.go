package hook

import (
	"encoding/json"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/rootfs"
)

// OwnsMount reports whether the last mount at folder is a new filesystem of the
// given type, and so not the host's.
func OwnsMount(mounts []specs.Mount, folder, filesystem string) bool {
	for _, m := range slices.Backward(mounts) {
		if path.Clean("/"+m.Destination) == folder {
			return m.Type == filesystem && !slices.Contains(m.Options, "bind") && !slices.Contains(m.Options, "rbind")
		}
	}
	return false
}

// openFromInside completes a plan that a CDI file holds for any container, and
// opens the root of the one in whose namespaces the hook runs.
func (p *Plan) openFromInside(bundle string) (*rootfs.Root, error) {
	var spec struct {
		Root   specs.Root
		Mounts []specs.Mount
		Linux  struct{ MountLabel string }
	}
	config, err := os.ReadFile(filepath.Join(bundle, "config.json"))
	if err == nil {
		err = json.Unmarshal(config, &spec)
	}
	base := "/"
	switch p.Rootfs = spec.Root.Path; {
	case err != nil:
		// A user namespace may be shut out of the bundle. runc starts hooks in the root.
		base, p.Rootfs = ".", "."
	case !filepath.IsAbs(p.Rootfs):
		p.Rootfs = filepath.Join(bundle, p.Rootfs)
	}
	root, err := rootfs.Open(base, p.Rootfs)
	if err != nil {
		return nil, err
	}
	if _, err := root.Stat(driver.Folder); err != nil {
		_ = root.Close()
		return nil, fmt.Errorf("%s is not the root of a container that has the driver (%w): regenerate the CDI file", p.Rootfs, err)
	}

	p.Log = filepath.Join(bundle, "log")
	p.CoverParams, p.MountLabel = OwnsMount(spec.Mounts, "/proc", "proc"), spec.Linux.MountLabel
	p.DRMLinks = slices.DeleteFunc(p.DRMLinks, func(link string) bool {
		_, err := root.Stat("/dev/dri/" + path.Base(link))
		return err != nil || !OwnsMount(spec.Mounts, "/dev", "tmpfs")
	})
	if p.EGLMask != "" {
		p.EGLMask = EGLMask(gpuMinorsIn(root))
	}
	return root, nil
}

func gpuMinorsIn(root *rootfs.Root) []int {
	names, _ := root.Names("/dev")
	var minors []int
	for _, name := range names {
		if minor, err := strconv.ParseUint(strings.TrimPrefix(name, "nvidia"), 10, 8); err == nil && strings.HasPrefix(name, "nvidia") {
			minors = append(minors, int(minor))
		}
	}
	return minors
}

// EGLMask returns the value for Plan.EGLMask.
func EGLMask(minors []int) string {
	var mask uint64
	for _, minor := range minors {
		mask |= 1 << minor
	}
	return fmt.Sprintf("%#x", mask)
}
