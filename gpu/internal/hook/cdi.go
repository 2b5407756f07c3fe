package hook

import (
	"encoding/json"
	"errors"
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
	"nvshim/gpu/internal/host/holders"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/rootfs"
	"nvshim/internal/problem"
)

// ReadSpec reads the spec in a container's bundle.
func ReadSpec(bundle string) (spec ocispec.Spec, err error) {
	config, err := os.ReadFile(filepath.Join(bundle, "config.json"))
	if err == nil {
		err = json.Unmarshal(config, &spec)
	}
	return spec, err
}

// BundleLog returns the path of the fifo whose lines containerd copies to its own log.
func BundleLog(bundle string) string {
	return filepath.Join(bundle, "log")
}

// openFromBundle opens the root of the container whose folder in /proc is given. It also
// fills in the parts of the plan that a CDI file cannot know, since one file serves all
// containers, and applies the container's memory limits for the same reason.
func openFromBundle(p *hookargs.Plan, process string, state specs.State) (root *rootfs.Root, warnings []error, err error) {
	bundle := state.Bundle
	spec, err := ReadSpec(bundle)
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
	if _, alsoEdited := spec.ImagePlan(); alsoEdited {
		// A running shim of an earlier release does not recognise a CDI file by a createRuntime hook.
		return nil, nil, problem.Causef("the container gets GPUs both through CDI and from a shim of an earlier release").
			Remedyf("recreate the pod")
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
	if err := limitMemory(p, &spec, gpuMinorsIn(root), state); err != nil {
		_ = root.Close()
		return nil, nil, err
	}

	p.Log = BundleLog(bundle)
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
	warnings = openGroupNodes(root, &spec, p.GroupNodes)
	if p.Claim != "" {
		// Linux 5.6 has no such marks. The DRA driver then has only kubelet's word that a container has ended.
		if err := holders.Mark(state.Pid, p.Claim); err != nil {
			warnings = append(warnings, fmt.Errorf("mark the container as a holder of its claim: %w", err))
		}
	}
	return root, warnings, nil
}

// openGroupNodes makes the container's own copies of the nodes at paths usable by all of its users.
// A node that comes from a volume, or that the runtime has bound for a user namespace, is not a copy,
// and changing it would change the host. It is left alone, with a warning if the user lacks its group.
func openGroupNodes(root *rootfs.Root, spec *ocispec.Spec, paths []string) (warnings []error) {
	if len(paths) == 0 {
		return nil
	}
	dev, devErr := root.OwnMount("/dev")
	if devErr == nil {
		defer dev.Close()
	}
	if !ocispec.OwnsMount(spec.Mounts, "/dev", "tmpfs") {
		devErr = rootfs.ErrVolume
	}
	user := spec.Process.User
	isRoot := user.UID == 0 && !spec.HasUserNamespace()
	for _, node := range spec.Linux.Devices {
		if !slices.Contains(paths, node.Path) || node.GID == nil {
			continue
		}
		err := devErr
		if err == nil {
			err = dev.ShareNode(strings.TrimPrefix(node.Path, "/dev"))
		}
		isMember := user.GID == *node.GID || slices.Contains(user.AdditionalGids, *node.GID)
		switch {
		case err == nil || isRoot || isMember:
		case errors.Is(err, rootfs.ErrVolume):
			warnings = append(warnings, problem.Causef("%s is the host's own node, which needs the host's group %d", node.Path, *node.GID).
				Remedyf("add that group to the container"))
		default:
			warnings = append(warnings, err)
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
