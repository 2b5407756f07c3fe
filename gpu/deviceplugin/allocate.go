package deviceplugin

import (
	"crypto/rand"
	"fmt"
	"path"
	"slices"
	"strings"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/nodes"
	"nvshim/gpu/internal/request"
)

// allocator answers for one container.
type allocator struct {
	config  Config
	kernel  kernel.Root
	cdiKind string
}

// answer tells kubelet how to give the devices to a container.
func (a allocator) answer(inv *inventory.Inventory, devices []device.Device) (*api.ContainerAllocateResponse, error) {
	var names, cdiNames []string
	for _, d := range devices {
		name := d.UUID()
		if a.config.IDsByIndex {
			name = d.Index()
		}
		names, cdiNames = append(names, name), append(cdiNames, a.cdiKind+"="+name)
	}
	channels := a.channels()

	response := &api.ContainerAllocateResponse{Envs: map[string]string{}}
	if a.config.lists(ListAsCDIDevices) {
		for _, name := range cdiNames {
			response.CdiDevices = append(response.CdiDevices, &api.CDIDevice{Name: name})
		}
	}
	if a.config.lists(ListAsCDIAnnotations) {
		response.Annotations = map[string]string{a.config.CDIAnnotationPrefix + "nvshim_" + rand.Text(): strings.Join(cdiNames, ",")}
	}
	if !a.config.lists(ListInEnv) && !a.config.lists(ListAsMounts) {
		return response, nil
	}

	response.Envs[request.DevicesVariable] = strings.Join(names, ",")
	if !a.config.lists(ListInEnv) {
		response.Envs[request.DevicesVariable] = request.MountFolder
	} else if len(channels) > 0 {
		response.Envs["NVIDIA_IMEX_CHANNELS"] = strings.Join(channels, ",")
	}
	if a.config.lists(ListAsMounts) {
		for _, channel := range channels {
			names = append(names, "imex/"+channel)
		}
		for _, name := range names {
			response.Mounts = append(response.Mounts, &api.Mount{HostPath: "/dev/null", ContainerPath: path.Join(request.MountFolder, name), ReadOnly: true})
		}
	}
	for variable, enabled := range map[string]bool{"NVIDIA_GDS": a.config.GDS, "NVIDIA_MOFED": a.config.MOFED, "NVIDIA_GDRCOPY": a.config.GDRCopy} {
		if enabled {
			response.Envs[variable] = "enabled"
		}
	}
	if a.config.PassDeviceSpecs {
		response.Devices = a.deviceSpecs(inv, devices)
	}
	return response, nil
}

// channels are left out on a driver that has none.
func (a allocator) channels() []string {
	if majors, err := a.kernel.Majors(); err != nil || majors.IMEX == 0 {
		return nil
	}
	var channels []string
	for _, channel := range a.config.IMEXChannels {
		channels = append(channels, fmt.Sprint(channel))
	}
	return channels
}

func (c Config) usesCDI() bool {
	return c.lists(ListAsCDIDevices) || c.lists(ListAsCDIAnnotations)
}

func (c Config) lists(strategy string) bool {
	return slices.Contains(c.ListStrategies, strategy)
}

// deviceSpecs returns all of the devices' nodes or none. The engine would fail on one
// that the host lacks, and a plugin in a pod cannot make it. Without specs, the shim
// goes by kubelet's record of the answer, and makes the nodes itself.
func (a allocator) deviceSpecs(inv *inventory.Inventory, devices []device.Device) []*api.DeviceSpec {
	host, err := nodes.ReadHost(a.kernel, inv.Driver.Root)
	if err != nil {
		return nil
	}
	all := append([]nodes.Node{host.Control()}, host.UVM()...)
	for _, d := range devices {
		all = append(all, host.GPU(d.GPU.Minor))
		if d.MIG == nil {
			continue
		}
		for _, name := range kernel.InstanceCapabilities(d.GPU.Minor, d.MIG.GPUInstance, d.MIG.ComputeInstance) {
			node, err := host.Capability(name)
			if err != nil {
				return nil
			}
			all = append(all, node)
		}
	}
	var specs []*api.DeviceSpec
	for i, node := range all {
		if slices.Index(all, node) < i {
			continue
		}
		if node.EnsureUnder(string(a.kernel)) != nil {
			return nil
		}
		specs = append(specs, &api.DeviceSpec{HostPath: node.Path, ContainerPath: node.Path, Permissions: "rw"})
	}
	return specs
}
