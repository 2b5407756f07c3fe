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

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/rootfs"
	"nvshim/internal/problem"
)

// openFromBundle opens the root of the container whose folder in /proc is given. It also
// fills in the parts of the plan that a CDI file cannot know, since one file serves all
// containers.
func openFromBundle(p *hookargs.Plan, process, bundle string) (root *rootfs.Root, warnings []error, err error) {
	var spec ocispec.Spec
	config, err := os.ReadFile(filepath.Join(bundle, "config.json"))
	if err == nil {
		err = json.Unmarshal(config, &spec)
	}
	base := process + "/root"
	p.Rootfs = spec.Root.Path
	switch {
	case err != nil && !p.Inside:
		return nil, nil, fmt.Errorf("read the container's spec: %w", err)
	case err != nil:
		// Inside a user namespace, the hook may lack permission to read the bundle. Use the
		// working directory, which runc sets to the container's root.
		base, p.Rootfs = ".", "."
	case !filepath.IsAbs(p.Rootfs):
		p.Rootfs = filepath.Join(bundle, p.Rootfs)
	}
	root, err = rootfs.Open(base, p.Rootfs)
	if err != nil {
		return nil, nil, err
	}
	if _, err := root.Stat(driver.Folder); err != nil {
		_ = root.Close()
		return nil, nil, problem.Causef("%s is not the root of a container that has the driver (%w)", p.Rootfs, err).
			Remedyf("regenerate the CDI file")
	}

	p.Log = filepath.Join(bundle, "log")
	p.CoverParams = ocispec.OwnsMount(spec.Mounts, "/proc", "proc")
	p.MountLabel = spec.Linux.MountLabel
	p.NamedManifests = driver.NamedManifests(spec.Process.Env.Get)
	p.DRMLinks = slices.DeleteFunc(p.DRMLinks, func(link string) bool {
		_, err := root.Stat("/dev/dri/" + path.Base(link))
		return err != nil || !ocispec.OwnsMount(spec.Mounts, "/dev", "tmpfs")
	})
	if p.EGLMask != "" {
		p.EGLMask = hookargs.EGLMask(gpuMinorsIn(root))
	}
	return root, closedNodes(root, &spec), nil
}

// closedNodes warns of each node that the CDI file opens to all users, but that the container's
// user may be unable to open. The file's mode has no effect on a node that comes from the host, as
// it does in a volume or in a user namespace.
func closedNodes(root *rootfs.Root, spec *ocispec.Spec) []error {
	const worldAccess = 0o006
	user := spec.Process.User
	if user.UID == 0 && !spec.HasUserNamespace() {
		return nil
	}
	var warnings []error
	for _, node := range spec.Linux.Devices {
		if node.FileMode == nil || node.GID == nil || *node.FileMode&worldAccess != worldAccess {
			continue
		}
		isMember := user.GID == *node.GID || slices.Contains(user.AdditionalGids, *node.GID)
		if info, err := root.Stat(node.Path); err == nil && info.Mode()&worldAccess != worldAccess && !isMember {
			warnings = append(warnings, problem.Causef("%s is the host's own node, which needs the host's group %d", node.Path, *node.GID).
				Remedyf("add that group to the container"))
		}
	}
	return warnings
}

// gpuMinorsIn returns the minors of the GPU nodes in the container's /dev.
func gpuMinorsIn(root *rootfs.Root) []int {
	names, _ := root.Names("/dev")
	var minors []int
	for _, name := range names {
		suffix, isNVIDIA := strings.CutPrefix(name, "nvidia")
		minor, err := strconv.ParseUint(suffix, 10, 8)
		if isNVIDIA && err == nil {
			minors = append(minors, int(minor))
		}
	}
	return minors
}
