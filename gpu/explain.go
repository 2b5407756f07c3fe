package gpu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/atomicwriter"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/nodes"
	"nvshim/gpu/internal/request"
)

const (
	// recordFile, in an edited bundle, holds the Explanation of its edits.
	recordFile   = "nvidia.json"
	recordFormat = 1
)

// Unlimited is the hard memory limit of a request that sets none.
const Unlimited uint64 = request.Unlimited

// Explanation says what a container got or would get, and why.
type Explanation struct {
	Format int `json:"format"`
	// Recorded is set if the container was created, and this is what it got then.
	Recorded bool `json:"recorded"`
	// Request is nil if the container is left untouched.
	Request *request.Request `json:"request"`
	// Refusal is the error with which the start would fail.
	Refusal      string        `json:"refusal,omitempty"`
	Denials      []string      `json:"denials,omitempty"`
	Warnings     []string      `json:"warnings,omitempty"`
	Driver       string        `json:"driver,omitempty"`
	Capabilities string        `json:"capabilities,omitempty"`
	Devices      []Device      `json:"devices,omitempty"`
	Nodes        []Node        `json:"nodes,omitempty"`
	Groups       []uint32      `json:"groups,omitempty"`
	Mounts       []specs.Mount `json:"mounts,omitempty"`
	MaskedPaths  []string      `json:"maskedPaths,omitempty"`
	// Links and Compat depend on the image, and are empty without its root.
	Links  []hook.Link `json:"links,omitempty"`
	Compat string      `json:"compat,omitempty"`
}

// Device is a GPU or a MIG device.
type Device struct {
	// Index is as in a request: "0", or "0:1" for a MIG device.
	Index string `json:"index"`
	UUID  string `json:"uuid"`
}

// Node is a character device.
type Node struct {
	// Path is empty for a MIG instance that does not exist yet.
	Path  string `json:"path,omitempty"`
	Major uint32 `json:"major"`
	Minor uint32 `json:"minor"`
}

// ExplainBundle explains the container in the bundle at the given absolute path.
// It may probe, and changes nothing else.
func ExplainBundle(ctx context.Context, dir string, settings Settings) (Explanation, error) {
	b, err := readBundle(dir)
	if err != nil {
		return Explanation{}, err
	}
	image, edited := b.imagePlan()
	explanation, err := readRecord(dir)
	if !edited || errors.Is(err, fs.ErrNotExist) {
		explanation = explainSpec(ctx, &b.spec, b.rootfs(), settings)
		if minors, _ := b.spec.AllowedNodes(); explanation.Request == nil && len(minors) > 0 {
			explanation.Warnings = append(explanation.Warnings, `its spec has GPUs already, from CDI or the like: see "nvshim ps"`)
		}
		return explanation, nil
	}
	explanation.preview(image)
	return explanation, err
}

// ExplainEnv explains an ordinary container with the given environment. rootfs
// is the absolute path of its root, or "".
func ExplainEnv(ctx context.Context, env []string, rootfs string, settings Settings) Explanation {
	var spec request.Spec
	spec.Process.Env = env
	return explainSpec(ctx, &spec, rootfs, settings)
}

func explainSpec(ctx context.Context, spec *request.Spec, rootfs string, settings Settings) Explanation {
	p, err := makePlan(ctx, spec, settings)
	if err != nil {
		explanation := plan{reading: p.reading}.explain()
		explanation.Refusal = err.Error()
		return explanation
	}
	explanation := p.explain()
	if p.edits.Image.Rootfs = rootfs; rootfs != "" && p.reading.Request != nil {
		explanation.preview(p.edits.Image)
	}
	return explanation
}

func (e *Explanation) preview(image hookargs.Plan) {
	links, compat, err := hook.Preview(image)
	if err != nil {
		e.Warnings = append(e.Warnings, "cannot look at the image: "+err.Error())
	}
	e.Links, e.Compat = links, compat.Reason
}

func (p plan) explain() Explanation {
	e := Explanation{
		Format:       recordFormat,
		Request:      p.reading.Request,
		Denials:      p.reading.Denials,
		Warnings:     p.warnings(),
		Driver:       p.edits.Image.DriverVersion,
		Capabilities: p.grant.Capabilities.String(),
		Devices:      devicesOf(p.grant),
		Groups:       p.edits.Groups,
		Mounts:       p.edits.Mounts,
		MaskedPaths:  p.edits.MaskedPaths,
	}
	for _, node := range slices.Concat(p.edits.Nodes, p.edits.MountedNodes) {
		e.Nodes = append(e.Nodes, Node{Path: node.Path, Major: node.Major, Minor: node.Minor})
	}
	return e
}

func devicesOf(granted grant.Grant) []Device {
	var devices []Device
	for _, gpu := range granted.GPUs {
		if len(gpu.MIG) == 0 {
			devices = append(devices, Device{Index: fmt.Sprint(gpu.Index), UUID: gpu.UUID})
		}
		for _, mig := range gpu.MIG {
			devices = append(devices, Device{Index: fmt.Sprint(gpu.Index, ":", mig.Index), UUID: mig.UUID})
		}
	}
	return devices
}

// edits returns as much of the edits as it takes to revert them.
func (e Explanation) edits() edits.Edits {
	earlier := edits.Edits{Mounts: e.Mounts, MaskedPaths: e.MaskedPaths, Groups: e.Groups}
	for _, node := range e.Nodes {
		earlier.Nodes = append(earlier.Nodes, nodes.Node{Major: node.Major, Minor: node.Minor})
	}
	return earlier
}

func (e Explanation) save(bundle string) error {
	e.Recorded = true
	content, err := json.Marshal(e)
	if err == nil {
		err = atomicwriter.WriteFile(filepath.Join(bundle, recordFile), content, 0o600)
	}
	if err != nil {
		return fmt.Errorf("cannot record the container's GPUs (%w): make room in its bundle", err)
	}
	return nil
}

func readRecord(bundle string) (Explanation, error) {
	path := filepath.Join(bundle, recordFile)
	content, err := os.ReadFile(path)
	if err != nil {
		return Explanation{}, err
	}
	var e Explanation
	if err := json.Unmarshal(content, &e); err != nil || e.Format != recordFormat {
		return Explanation{}, fmt.Errorf("%s is damaged or from a newer release: read config.json beside it", path)
	}
	return e, nil
}
