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

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/rootfs"
)

// openFromInside completes a plan that a CDI file holds for any container, and
// opens the root of the one in whose namespaces the hook runs.
func openFromInside(p *hookargs.Plan, bundle string) (*rootfs.Root, error) {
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
	p.CoverParams, p.MountLabel = ocispec.OwnsMount(spec.Mounts, "/proc", "proc"), spec.Linux.MountLabel
	p.DRMLinks = slices.DeleteFunc(p.DRMLinks, func(link string) bool {
		_, err := root.Stat("/dev/dri/" + path.Base(link))
		return err != nil || !ocispec.OwnsMount(spec.Mounts, "/dev", "tmpfs")
	})
	if p.EGLMask != "" {
		p.EGLMask = hookargs.EGLMask(gpuMinorsIn(root))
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
