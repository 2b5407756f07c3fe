// Package answer renders an allocation as a device plugin's answer to kubelet. It does no I/O.
package answer

import (
	"crypto/rand"
	"errors"
	"fmt"
	"path"
	"strings"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/request"
)

// Options say in which ways an answer names its devices. Any number of them can be combined.
type Options struct {
	InEnv, AsMounts, AsCDIDevices, AsCDIAnnotation bool
	// ByIndex names devices by index in place of UUID.
	ByIndex                      bool
	CDIKind, CDIAnnotationPrefix string
	// Extras are passed on by InEnv and AsMounts. For CDI, they must be in the CDI file.
	request.Extras
	// Memory holds hard limits in bytes, by UUID. Each must be whole MiB.
	Memory map[string]uint64
}

// Render returns the answer that gives a container the devices, and asks the engine to add the
// nodes. nodes may be empty.
func Render(devices []device.Device, nodes []host.Node, o Options) (*api.ContainerAllocateResponse, error) {
	var names, cdiNames, channels []string
	for _, d := range devices {
		name := d.UUID()
		if o.ByIndex {
			name = d.Index()
		}
		names = append(names, name)
		// After a reboot, plain runc would follow an index to a GPU on which the container has no limit.
		if len(o.Memory) > 0 {
			name = d.UUID()
		}
		cdiNames = append(cdiNames, o.CDIKind+"="+name)
	}
	for _, channel := range o.IMEXChannels {
		channels = append(channels, fmt.Sprint(channel))
	}

	// With CDI alone, "void" hides a CUDA image's "all" from a runtime that would act on it.
	response := &api.ContainerAllocateResponse{Envs: map[string]string{request.DevicesVariable: "void"}}
	for _, node := range nodes {
		response.Devices = append(response.Devices, &api.DeviceSpec{HostPath: node.Path, ContainerPath: node.Path, Permissions: "rw"})
	}
	if len(o.Memory) > 0 {
		response.Envs[request.AllocatedMemoryVariable] = request.FormatAllocatedMemory(o.Memory)
		cdiNames = append(cdiNames, o.CDIKind+"="+request.GuardDevice)
		if !o.AsCDIDevices && !o.AsCDIAnnotation {
			response.Mounts = append(response.Mounts, &api.Mount{HostPath: "/dev/null", ContainerPath: request.GuardMount, ReadOnly: true})
		}
	}
	if o.AsCDIDevices {
		for _, name := range cdiNames {
			response.CdiDevices = append(response.CdiDevices, &api.CDIDevice{Name: name})
		}
	}
	if o.AsCDIAnnotation {
		// The key must differ from those of the container's other answers.
		key, keyErr := cdi.AnnotationKey("nvshim", rand.Text())
		value, valueErr := cdi.AnnotationValue(cdiNames)
		if err := errors.Join(keyErr, valueErr); err != nil {
			return nil, err
		}
		response.Annotations = map[string]string{o.CDIAnnotationPrefix + strings.TrimPrefix(key, cdi.AnnotationPrefix): value}
	}
	if o.AsMounts {
		response.Envs[request.DevicesVariable] = request.MountFolder
		mount := func(name string) {
			response.Mounts = append(response.Mounts, &api.Mount{HostPath: "/dev/null", ContainerPath: path.Join(request.MountFolder, name), ReadOnly: true})
		}
		for _, name := range names {
			mount(name)
		}
		for _, channel := range channels {
			mount("imex/" + channel)
		}
	}
	if o.InEnv {
		response.Envs[request.DevicesVariable] = strings.Join(names, ",")
		if len(channels) > 0 {
			response.Envs[request.IMEXVariable] = strings.Join(channels, ",")
		}
	}
	for variable, enabled := range request.Switches(&o.Extras) {
		if *enabled && (o.InEnv || o.AsMounts) {
			response.Envs[variable] = "enabled"
		}
	}
	return response, nil
}
