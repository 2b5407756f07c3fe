package deviceplugin

import (
	"slices"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/grant"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/render/answer"
	"nvshim/gpu/internal/request"
)

// allocator answers for one container.
type allocator struct {
	config  Config
	kernel  kernel.Root
	cdiKind string
}

// answer tells kubelet how to give the devices to a container. limits are in bytes, by UUID.
func (a allocator) answer(inv *inventory.Inventory, devices []device.Device, limits map[string]uint64) (*api.ContainerAllocateResponse, error) {
	c := a.config
	options := answer.Options{
		InEnv: c.lists(ListInEnv), AsMounts: c.lists(ListAsMounts),
		AsCDIDevices: c.lists(ListAsCDIDevices), AsCDIAnnotation: c.lists(ListAsCDIAnnotations),
		ByIndex: c.IDsByIndex, CDIKind: a.cdiKind, CDIAnnotationPrefix: c.CDIAnnotationPrefix,
		Extras: request.Extras{GDS: c.GDS, MOFED: c.MOFED, GDRCopy: c.GDRCopy, IMEXChannels: a.channels()},
		Memory: limits,
	}
	var nodes []host.Node
	// With CDI alone, the CDI file has the nodes. With a limit it must be their only source, or else
	// an engine that ignores CDI would add them without the limit.
	if c.PassDeviceSpecs && (options.InEnv || options.AsMounts) && (len(limits) == 0 || !c.usesCDI()) {
		nodes = a.nodes(inv, devices)
	}
	return answer.Render(devices, nodes, options)
}

// nodes returns either all the nodes that CUDA needs for the devices, or none. The engine would
// fail on a node that the host lacks, and a plugin in a pod cannot make one. An answer without
// nodes still works: the shim goes by kubelet's record, and makes the nodes itself.
func (a allocator) nodes(inv *inventory.Inventory, devices []device.Device) []host.Node {
	req := request.Request{Source: request.AllocationSource, Capabilities: "compute"}
	for _, d := range devices {
		req.IDs = append(req.IDs, d.UUID())
	}
	_, edits, err := pipeline.Pipeline{Root: a.kernel, Grant: grant.Policy{StrictCapabilities: true}}.ForRequest(req, inv)
	if err != nil || host.EnsureNodes(a.kernel, edits.AllNodes()) != nil {
		return nil
	}
	return edits.AllNodes()
}

// channels returns the IMEX channels to give to containers, or nil if the driver has none.
func (a allocator) channels() []uint32 {
	if majors, err := a.kernel.Majors(); err != nil || majors.IMEX == 0 {
		return nil
	}
	return a.config.IMEXChannels
}

func (c Config) usesCDI() bool {
	return c.lists(ListAsCDIDevices) || c.lists(ListAsCDIAnnotations)
}

func (c Config) lists(strategy string) bool {
	return slices.Contains(c.ListStrategies, strategy)
}
