// Package cdi describes the host's GPUs in the Container Device Interface, with
// the same edits that the shim would make.
package cdi

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/moby/sys/atomicwriter"
	"github.com/opencontainers/runtime-spec/specs-go"
	"sigs.k8s.io/yaml"
	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"nvshim/gpu"
	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/request"
)

// Kind is the one that ctr, Docker and Podman ask for.
const Kind = "nvidia.com/gpu"

// Spec is the content of a CDI file.
type Spec struct {
	cdispec.Spec
	all edits.Edits
}

// Options shape a Spec. The zero value gives the usual one.
type Options struct {
	// Kind defaults to the package's.
	Kind string
	// These come with every device.
	GDS, MOFED, GDRCopy bool
	IMEXChannels        []uint32
}

// Generate describes each usable GPU and MIG device by index and by UUID, and all
// of them as "all". It changes nothing on the host.
func Generate(inv *gpu.Inventory, settings gpu.Settings, options Options) (*Spec, error) {
	shim, err := gpu.FindShim()
	if err != nil {
		return nil, err
	}
	g := generator{inventory: inv, settings: settings, extras: request.Extras{GDS: options.GDS, MOFED: options.MOFED, GDRCopy: options.GDRCopy, IMEXChannels: options.IMEXChannels}}
	// A file cannot follow a socket that comes and goes, and a stale mount fails the start.
	g.settings.Edits.OmittedSockets = edits.Daemons()
	if g.common, err = g.editsFor(request.Request{}); err != nil {
		return nil, err
	}
	all, err := g.editsFor(request.Request{All: true})
	if err != nil {
		return nil, err
	}

	spec := &Spec{all: all, Spec: cdispec.Spec{Kind: cmp.Or(options.Kind, Kind), ContainerEdits: commonEdits(g.common, all.Image, shim)}}
	for _, device := range deviceNames(inv) {
		own, err := g.editsFor(request.Request{IDs: device[:1]})
		if err != nil {
			return nil, err
		}
		for _, name := range device {
			spec.Devices = append(spec.Devices, cdispec.Device{Name: name, ContainerEdits: nodeEdits(own, g.common)})
		}
	}
	spec.Devices = append(spec.Devices, cdispec.Device{Name: "all", ContainerEdits: nodeEdits(all, g.common)})
	spec.Version, err = cdispec.MinimumRequiredVersion(&spec.Spec)
	return spec, err
}

type generator struct {
	inventory *gpu.Inventory
	settings  gpu.Settings
	extras    request.Extras
	common    edits.Edits
}

func (g generator) editsFor(req request.Request) (edits.Edits, error) {
	// Nothing tells a CDI file what capabilities a container wants.
	req.Source, req.Capabilities, req.Extras = "the CDI file", "all", g.extras
	granted, err := grant.Decide(req, g.inventory, g.settings.Grant)
	if err != nil {
		return edits.Edits{}, err
	}
	usual := request.Spec{Mounts: []specs.Mount{{Destination: "/dev", Type: "tmpfs"}}}
	return edits.For(granted, edits.Target{Spec: &usual, Kernel: kernel.Host, Inventory: g.inventory, Policy: g.settings.Edits})
}

// deviceNames returns the index and the UUID of each device.
func deviceNames(inv *gpu.Inventory) [][]string {
	var names [][]string
	for _, g := range inv.GPUs {
		if g.Fault == "" {
			names = append(names, []string{strconv.Itoa(g.Index), g.UUID})
		}
		for _, mig := range g.MIG {
			names = append(names, []string{fmt.Sprint(g.Index, ":", mig.Index), mig.UUID})
		}
	}
	return names
}

func commonEdits(common edits.Edits, image hookargs.Plan, shim string) cdispec.ContainerEdits {
	result := nodeEdits(common, edits.Edits{})
	// This keeps NVIDIA's runtime, too, from adding what the image's variable says.
	result.Env = []string{request.DevicesVariable + "=void"}
	for _, m := range common.Mounts {
		result.Mounts = append(result.Mounts, &cdispec.Mount{HostPath: m.Source, ContainerPath: m.Destination, Options: m.Options, Type: m.Type})
	}
	image.Inside = true
	h := image.Hook(shim)
	result.Hooks = []*cdispec.Hook{{HookName: "createContainer", Path: h.Path, Args: h.Args, Env: h.Env, Timeout: h.Timeout}}
	return result
}

// nodeEdits returns the nodes and groups that own has beyond common.
func nodeEdits(own, common edits.Edits) cdispec.ContainerEdits {
	var result cdispec.ContainerEdits
	for _, n := range own.Nodes {
		if !slices.Contains(common.Nodes, n) {
			result.DeviceNodes = append(result.DeviceNodes, &cdispec.DeviceNode{
				Path: n.Path, Type: "c", Major: int64(n.Major), Minor: int64(n.Minor), FileMode: &n.Mode, UID: &n.UID, GID: &n.GID,
			})
		}
	}
	for _, group := range own.Groups {
		if !slices.Contains(common.Groups, group) {
			result.AdditionalGIDs = append(result.AdditionalGIDs, group)
		}
	}
	return result
}

// Encode returns YAML, or JSON if the file's name calls for that.
func (s *Spec) Encode(fileName string) ([]byte, error) {
	if filepath.Ext(fileName) == ".json" {
		content, err := json.MarshalIndent(s.Spec, "", "  ")
		return append(content, '\n'), err
	}
	return yaml.Marshal(s.Spec)
}

// Write replaces the file atomically, and creates the host nodes that it names. It
// reports false, and leaves the file alone, if that is current.
func (s *Spec) Write(path string) (changed bool, err error) {
	if extension := filepath.Ext(path); extension != ".json" && extension != ".yaml" {
		return false, errors.New("engines read only CDI files named *.yaml or *.json: rename " + path)
	}
	content, err := s.Encode(path)
	if err != nil {
		return false, err
	}
	if err := s.all.EnsureOnHost(); err != nil {
		return false, err
	}
	if present, _ := os.ReadFile(path); slices.Equal(present, content) {
		return false, nil
	}
	err = os.MkdirAll(filepath.Dir(path), 0o755)
	if err == nil {
		err = atomicwriter.WriteFile(path, content, 0o644)
	}
	if err != nil {
		return false, fmt.Errorf("cannot write %s (%w): run this as root, or choose another file", path, err)
	}
	return true, nil
}
