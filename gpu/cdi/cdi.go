// Package cdi describes the host's GPUs in the Container Device Interface, with
// the same edits that the shim would make.
package cdi

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/atomicwriter"
	"sigs.k8s.io/yaml"
	"tags.cncf.io/container-device-interface/pkg/parser"
	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"nvshim/gpu"
	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/engines"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/render/cdifile"
	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
	"nvshim/internal/rootless"
)

// Kind is the one that ctr, Docker and Podman ask for.
const Kind = "nvidia.com/gpu"

// Spec is the content of a CDI file.
type Spec struct {
	cdispec.Spec
	// nodes are all that the file names.
	nodes    []host.Node
	warnings []string
}

// Warnings say what the file leaves out, and why.
func (s *Spec) Warnings() []string {
	return s.warnings
}

// Options shape a Spec. The zero value gives the usual one.
type Options struct {
	// Kind defaults to the constant Kind.
	Kind string
	// These devices come with every GPU of the file.
	GDS, MOFED, GDRCopy bool
	IMEXChannels        []uint32
}

// Generate describes each usable GPU and MIG device by index and by UUID, and all
// of them as "all". On a host with a kubelet, it adds request.GuardDevice. It changes nothing on the host.
func Generate(inv *gpu.Inventory, settings gpu.Settings, options Options) (*Spec, error) {
	kind := cmp.Or(options.Kind, Kind)
	if _, _, _, err := parser.ParseQualifiedName(kind + "=all"); err != nil {
		return nil, problem.Causef("%q is not a kind of CDI device (%w)", kind, err).Remedyf("write it like %s", Kind)
	}
	shim, err := gpu.FindShim()
	if err != nil {
		return nil, err
	}
	// A file cannot follow a socket that comes and goes, and a stale mount fails the start.
	settings.Edits.OmittedSockets = edits.Daemons()
	// Nothing tells a CDI file which capabilities a container wants, so it gives them all.
	req := request.Request{
		Source: "the CDI file", All: true, Capabilities: "all",
		Extras: request.Extras{GDS: options.GDS, MOFED: options.MOFED, GDRCopy: options.GDRCopy, IMEXChannels: options.IMEXChannels},
	}
	granted, all, err := pipeline.Pipeline{Root: kernel.Host, Rootless: rootless.Active(), Grant: settings.Grant, Edits: settings.Edits}.ForRequest(req, inv)
	if err != nil {
		return nil, err
	}
	nameGroups := len(all.Groups(all.AllNodes())) > 0 && engines.AllReadGroups()
	hasKubelet := !rootless.Active() && kubelet.At(settings.KubeletDir).Present()
	if hasKubelet && kubelet.At(settings.KubeletDir) != kubelet.DefaultDir {
		all.Image.KubeletDir = settings.KubeletDir
	}
	spec, err := cdifile.Render(all, kind, shim, nameGroups)
	if hasKubelet {
		// Only the name matters, but engines refuse a device without edits.
		hideImagesRequest := cdispec.ContainerEdits{Env: []string{request.DevicesVariable + "=void"}}
		spec.Devices = append(spec.Devices, cdispec.Device{Name: request.GuardDevice, ContainerEdits: hideImagesRequest})
	}
	return &Spec{Spec: spec, nodes: all.AllNodes(), warnings: slices.Concat(granted.Warnings, all.Warnings)}, err
}

// Encode returns YAML, or JSON if the file's name calls for that.
func (s *Spec) Encode(fileName string) ([]byte, error) {
	if filepath.Ext(fileName) == ".json" {
		content, err := json.MarshalIndent(s.Spec, "", "  ")
		return append(content, '\n'), err
	}
	return yaml.Marshal(s.Spec)
}

// Write replaces the file atomically, and creates the host nodes that it names. If the
// file has this content already, Write leaves it alone and reports false.
func (s *Spec) Write(path string) (changed bool, err error) {
	if extension := filepath.Ext(path); extension != ".json" && extension != ".yaml" {
		return false, problem.Causef("engines read only CDI files named *.yaml or *.json").Remedyf("rename %s", path)
	}
	content, err := s.Encode(path)
	if err != nil {
		return false, err
	}
	if err := host.ProvideNodes(s.nodes); err != nil {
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
		return false, problem.Causef("cannot write %s (%w)", path, err).Remedyf("run this as root, or choose another file")
	}
	return true, nil
}
