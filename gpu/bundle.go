package gpu

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/containerd/log"
	"github.com/moby/sys/atomicwriter"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook"
	"nvshim/gpu/internal/kernel"
	"nvshim/gpu/internal/nodes"
	"nvshim/gpu/internal/request"
)

// HookVerb is the first argument with which runc calls this executable as a
// prestart hook. A program that uses Editor must then call RunHook.
const HookVerb = hook.Verb

// RunHook takes the arguments after HookVerb. The process must exit afterwards.
func RunHook(args []string, stdin io.Reader) error {
	return hook.Run(args, stdin)
}

// Editor edits bundles.
type Editor struct {
	// LoadSettings is only called for a container that makes a request, so that
	// bad settings cannot stop the others.
	LoadSettings func() (Settings, error)
	// HookLog names the file or fifo, relative to the bundle, that takes the
	// hook's warnings.
	HookLog string
}

// requestSpec is the part of a spec that every container pays for decoding.
type requestSpec struct {
	Root    specs.Root    `json:"root"`
	Mounts  []specs.Mount `json:"mounts"`
	Hooks   *specs.Hooks  `json:"hooks"`
	Process struct {
		Env []string `json:"env"`
	} `json:"process"`
}

// Edit gives the container in the bundle at the given absolute path what it
// asks for, and reports whether it asked. If it did not, or if Edit fails,
// config.json is left as it was.
func (e Editor) Edit(ctx context.Context, bundle string) (edited bool, err error) {
	configPath := filepath.Join(bundle, "config.json")
	config, err := os.ReadFile(configPath)
	if err != nil {
		return false, err
	}
	var spec requestSpec
	if err := json.Unmarshal(config, &spec); err != nil {
		return false, fmt.Errorf("parse %s: %w", configPath, err)
	}
	req, requested := request.Read(spec.Process.Env, spec.Hooks)
	if !requested {
		return false, nil
	}

	rootfs := spec.Root.Path
	if !filepath.IsAbs(rootfs) {
		rootfs = filepath.Join(bundle, rootfs)
	}
	changes, err := e.plan(ctx, req, spec.Mounts, hook.Plan{Rootfs: rootfs, Log: filepath.Join(bundle, e.HookLog)})
	if err != nil {
		return false, err
	}
	if config, err = changes.Apply(config); err != nil {
		return false, fmt.Errorf("edit %s: %w", configPath, err)
	}
	for _, node := range changes.Nodes {
		// runc makes the container's nodes itself, so most work without.
		if err := node.EnsureOnHost(); err != nil {
			log.G(ctx).WithError(err).Warn("the host lacks a GPU node or its /dev/char link, which user namespaces and systemd reloads need")
		}
	}
	info, err := os.Stat(configPath)
	if err != nil {
		return false, err
	}
	if err := atomicwriter.WriteFile(configPath, config, info.Mode().Perm()); err != nil {
		return false, fmt.Errorf("write %s: %w", configPath, err)
	}
	return true, nil
}

// plan goes from a request to edits. The hook's plan comes with the
// container's paths filled in.
func (e Editor) plan(ctx context.Context, req request.Request, mounts []specs.Mount, prestart hook.Plan) (edits.Edits, error) {
	if err := edits.CheckDriverFolder(mounts); err != nil {
		return edits.Edits{}, err
	}
	settings, err := e.LoadSettings()
	if err != nil {
		return edits.Edits{}, err
	}
	inv, err := CurrentInventory(ctx, settings)
	if err != nil {
		return edits.Edits{}, err
	}
	granted, err := grant.Decide(req, inv.GPUs)
	if err != nil {
		return edits.Edits{}, err
	}
	for _, gpu := range granted.Withheld {
		log.G(ctx).Warnf("leaving GPU %d out of \"all\": %s", gpu.Index, gpu.Fault)
	}

	var minors []int
	for _, gpu := range granted.GPUs {
		minors = append(minors, gpu.Minor)
	}
	deviceNodes, err := nodes.For(kernel.Host, minors)
	if err != nil {
		return edits.Edits{}, err
	}
	self, err := os.Executable()
	if err != nil {
		return edits.Edits{}, err
	}
	if !inv.Driver.HasCUDA() {
		log.G(ctx).Warnf("CUDA will not work in the container: the host lacks libcuda.so.%s", inv.Driver.Version)
	}
	sockets, skipped := edits.SocketMounts("/run", mounts)
	for _, reason := range skipped {
		log.G(ctx).WithError(reason).Warn("leaving out a socket of the NVIDIA driver")
	}
	prestart.DriverVersion, prestart.Files, prestart.MakeAliases = inv.Driver.Version, inv.Driver.Files, inv.Driver.View == ""
	return edits.Edits{
		Nodes:    deviceNodes,
		Mounts:   append(edits.DriverMounts(inv.Driver), sockets...),
		Prestart: prestart.Hook(self),
	}, nil
}
