package gpu

import (
	"context"
	"errors"
	"io/fs"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/request"
	"nvshim/internal/rootless"
)

// Unlimited is the hard memory limit of a request that sets none.
const Unlimited uint64 = request.Unlimited

// Explanation says what a container got or would get, and why.
type Explanation struct {
	Format int `json:"format"`
	// Recorded is set if this is what the container got when it was created.
	Recorded bool `json:"recorded"`
	// Bypassed is set if the container exists without the edits that this runtime would make.
	// The fields that describe edits are empty then.
	Bypassed bool `json:"bypassed,omitempty"`
	// Privileged containers can open every GPU, whatever Devices says.
	Privileged bool `json:"privileged,omitempty"`
	// Request is nil if the container is left untouched.
	Request *request.Request `json:"request"`
	// Refusal is the error with which the start would fail.
	Refusal      string   `json:"refusal,omitempty"`
	Denials      []string `json:"denials,omitempty"`
	Warnings     []string `json:"warnings,omitempty"`
	Driver       string   `json:"driver,omitempty"`
	Capabilities string   `json:"capabilities,omitempty"`
	// Devices are all that the container can open, including those that its spec had already.
	Devices     []Device      `json:"devices,omitempty"`
	Nodes       []Node        `json:"nodes,omitempty"`
	Groups      []uint32      `json:"groups,omitempty"`
	Mounts      []specs.Mount `json:"mounts,omitempty"`
	MaskedPaths []string      `json:"maskedPaths,omitempty"`
	// Limits are the memory limits that this runtime sets. A CDI file's hooks may set others.
	Limits []grant.Limit `json:"limits,omitempty"`
	// Links and Compat depend on the image. They are empty if its root was not given.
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

// ExplainBundle explains the container in the bundle at the given absolute path. It may probe,
// and changes nothing else.
func ExplainBundle(ctx context.Context, dir string, settings Settings) (Explanation, error) {
	return explainBundle(ctx, dir, settings, false)
}

// ExplainContainer is ExplainBundle for a container that has been created. If the container
// lacks the edits that it should have, the result says that this runtime was bypassed.
func ExplainContainer(ctx context.Context, dir string, settings Settings) (Explanation, error) {
	return explainBundle(ctx, dir, settings, true)
}

func explainBundle(ctx context.Context, dir string, settings Settings, created bool) (Explanation, error) {
	b, err := readBundle(dir)
	if err != nil {
		return Explanation{}, err
	}
	inventory := func() *Inventory {
		inv, _ := CurrentInventory(ctx, settings)
		return inv
	}
	image, hasHook := b.spec.ImagePlan()
	e, err := readRecord(dir)
	switch {
	case err == nil && hasHook && rootless.Active():
		// The image is mounted only in the namespace of the rootless engine.
	case err == nil && hasHook:
		e.preview(image)
	case err == nil && created && e.Request != nil && e.Request.NodesOnly:
		// Use the record as it is. Edits that only replace nodes add no hook to preview.
	case hasHook && !errors.Is(err, fs.ErrNotExist):
		return Explanation{}, err
	default:
		if err := b.revertEarlierEdits(); err != nil {
			return Explanation{}, err
		}
		e = explainSpec(ctx, &b.spec, b.rootfs(), settings)
		if created && !hasHook && e.needsEdits() {
			e = Explanation{Format: recordFormat, Bypassed: true, Request: e.Request, Refusal: e.Refusal}
		}
	}
	// Also list the GPUs that the spec lets the container open. The exception is a preview of the
	// edits for an allocation, because those edits would remove the spec's other GPUs.
	if e.Recorded || len(e.Nodes) == 0 || len(e.Request.Allocated) == 0 {
		e.Devices = e.openDevices(&b.spec, inventory)
	}
	e.Privileged = b.spec.AllowsAllDevices()
	return e, nil
}

// needsEdits reports whether this runtime would certainly have edited the spec. A NodesOnly
// request needs no edit if the spec has the right nodes already. If such a request is refused now,
// for example because its GPU is lost, there is no way to tell whether the nodes were right.
func (e Explanation) needsEdits() bool {
	return e.Request != nil && (!e.Request.NodesOnly || e.Refusal == "")
}

// ExplainEnv explains an ordinary container with the given environment. rootfs is the absolute
// path of its root, or "".
func ExplainEnv(ctx context.Context, env []string, rootfs string, settings Settings) Explanation {
	var spec ocispec.Spec
	spec.Process.Env = env
	return explainSpec(ctx, &spec, rootfs, settings)
}

func explainSpec(ctx context.Context, spec *ocispec.Spec, rootfs string, settings Settings) Explanation {
	result, err := settings.plan(ctx, spec)
	e := settings.explain(result)
	if err != nil {
		e.Refusal = err.Error()
	}
	if e.Driver != "" && rootfs != "" {
		result.Edits.Image.Rootfs = rootfs
		e.preview(result.Edits.Image)
	}
	return e
}

func (e *Explanation) preview(image hookargs.Plan) {
	links, compat, err := hook.Preview(image)
	if err != nil {
		e.Warnings = append(e.Warnings, "cannot look at the image: "+err.Error())
	}
	e.Links, e.Compat = links, compat.Reason
}

func (s Settings) explain(result pipeline.Result) Explanation {
	e := Explanation{
		Format:       recordFormat,
		Request:      result.Request,
		Denials:      result.Denials,
		Warnings:     s.warnings(result),
		Driver:       result.Edits.Image.DriverVersion,
		Capabilities: result.Grant.Capabilities.String(),
		Devices:      listDevices(device.All(result.Grant.GPUs)),
		Limits:       result.Grant.Limits,
		Groups:       result.Edits.Groups,
		Mounts:       result.Edits.Mounts,
		MaskedPaths:  result.Edits.MaskedPaths,
	}
	for _, node := range result.Edits.AllNodes() {
		e.Nodes = append(e.Nodes, Node{Path: node.Path, Major: node.Major, Minor: node.Minor})
	}
	return e
}

// listDevices leaves a GPU out if one of its MIG devices follows it.
func listDevices(devices []device.Device) []Device {
	var list []Device
	for i, d := range devices {
		if d.MIG != nil || i+1 == len(devices) || devices[i+1].MIG == nil {
			list = append(list, Device{Index: d.Index(), UUID: d.UUID()})
		}
	}
	return list
}
