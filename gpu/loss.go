package gpu

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/ocispec"
)

// ToolkitNodes returns the paths of the GPUs' and MIG devices' nodes that a running container
// has, if NVIDIA's toolkit has served it. pid is the container's first process. It returns nil for
// a privileged container, which has every node under any runtime.
func ToolkitNodes(dir string, pid int) ([]string, error) {
	b, err := readBundle(dir)
	if err != nil {
		return nil, err
	}
	if _, isOurs := b.spec.ImagePlan(); isOurs || b.spec.AllowsAllDevices() {
		return nil, nil
	}
	// NVIDIA's CDI modes add the nodes to the spec. Its hook adds them to the container alone.
	nodes := nodesInSpec(&b.spec)
	if len(b.spec.ToolkitHooks()) > 0 {
		found, err := nodesUnder(fmt.Sprintf("/proc/%d/root", pid))
		return slices.Concat(nodes, found), err
	}
	if !b.spec.EditedThroughCDI() {
		return nil, nil
	}
	return nodes, nil
}

func nodesInSpec(spec *ocispec.Spec) []string {
	var paths []string
	minors, capabilities := spec.GPUNodes()
	for _, minor := range minors {
		paths = append(paths, device.NodePath(int(minor)))
	}
	for _, minor := range capabilities {
		paths = append(paths, ocispec.CapabilityPath(minor))
	}
	return paths
}

// nodesUnder names each node by its number, because the container can rename its files.
func nodesUnder(root string) ([]string, error) {
	dir, err := os.OpenRoot(root)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	gpus, _ := fs.Glob(dir.FS(), "dev/nvidia[0-9]*")
	capabilities, _ := fs.Glob(dir.FS(), ocispec.CapabilityFolder[1:]+"/nvidia-cap[0-9]*")
	var paths []string
	for _, name := range slices.Concat(gpus, capabilities) {
		info, err := dir.Lstat(name)
		if err != nil || info.Mode()&fs.ModeCharDevice == 0 {
			continue
		}
		stat, ok := info.Sys().(*syscall.Stat_t)
		if !ok {
			continue
		}
		number := ocispec.Number{Major: unix.Major(stat.Rdev), Minor: unix.Minor(stat.Rdev)}
		if number.IsGPU() {
			paths = append(paths, device.NodePath(int(number.Minor)))
		} else if "/"+path.Dir(name) == ocispec.CapabilityFolder {
			paths = append(paths, ocispec.CapabilityPath(number.Minor))
		}
	}
	return paths, nil
}

// KeepsNodes reports whether this runtime would give a container all the given nodes. config is
// the container's spec as the engine made it. KeepsNodes may probe, and changes nothing else.
func KeepsNodes(ctx context.Context, config []byte, nodes []string, settings Settings) (bool, error) {
	var spec ocispec.Spec
	if err := json.Unmarshal(config, &spec); err != nil {
		return false, fmt.Errorf("parse the container's spec: %w", err)
	}
	// A failed probe must not pass for a refusal by the policy.
	if _, err := CurrentInventory(ctx, settings); err != nil {
		return false, err
	}
	result, err := settings.plan(ctx, &spec)
	if err != nil {
		// The container would fail to start, and so keep nothing.
		return false, ctx.Err()
	}
	kept := nodesInSpec(&spec)
	for _, node := range result.Edits.AllNodes() {
		kept = append(kept, node.Path)
	}
	return !slices.ContainsFunc(nodes, func(node string) bool { return !slices.Contains(kept, node) }), nil
}
