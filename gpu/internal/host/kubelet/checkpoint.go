// Package kubelet reads which devices kubelet has allocated to a container.
package kubelet

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/encoding/protowire"

	"nvshim/gpu/internal/request"
)

// DefaultDir is where kubelet meets device plugins, whatever its --root-dir.
const DefaultDir = "/var/lib/kubelet/device-plugins"

// Dir is a folder like DefaultDir.
type Dir string

// At returns the given folder, or DefaultDir for an empty path.
func At(path string) Dir {
	return Dir(cmp.Or(path, DefaultDir))
}

// Present reports whether the node has a kubelet.
func (d Dir) Present() bool {
	_, err := os.Stat(string(d))
	return !errors.Is(err, fs.ErrNotExist)
}

type checkpoint struct {
	Data *struct {
		PodDeviceEntries []struct {
			PodUID, ContainerName string
			// AllocResp is the plugin's ContainerAllocateResponse.
			AllocResp []byte
		}
		// RegisteredDevices are the healthy ones, by resource.
		RegisteredDevices map[string][]string
	}
}

func (d Dir) checkpointPath() string {
	return filepath.Join(string(d), "kubelet_internal_checkpoint")
}

// HealthyDevices counts those of each resource. It is empty if the file is unreadable.
func (d Dir) HealthyDevices() map[string]int {
	counts := map[string]int{}
	var file checkpoint
	if content, _ := os.ReadFile(d.checkpointPath()); json.Unmarshal(content, &file) == nil && file.Data != nil {
		for resource, ids := range file.Data.RegisteredDevices {
			counts[resource] = len(ids)
		}
	}
	return counts
}

// Allocations returns what each device plugin answered for the container. kubelet
// replaces the file atomically, and does so before it creates the container.
func (d Dir) Allocations(podUID, container string) ([]request.Allocation, error) {
	path := d.checkpointPath()
	content, err := os.ReadFile(path)
	// kubelet first writes it when a plugin registers.
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var allocations []request.Allocation
	if err == nil {
		allocations, err = parse(content, podUID, container)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot tell which GPUs kubelet allocated, because %s is unreadable (%w): repair the file, or have the device plugin pass device specs", path, err)
	}
	return allocations, nil
}

func parse(content []byte, podUID, container string) ([]request.Allocation, error) {
	var file checkpoint
	if err := json.Unmarshal(content, &file); err != nil {
		return nil, err
	}
	if file.Data == nil {
		return nil, errors.New("it has no Data")
	}
	var allocations []request.Allocation
	for _, entry := range file.Data.PodDeviceEntries {
		if entry.PodUID == podUID && entry.ContainerName == container {
			allocation, err := parseResponse(entry.AllocResp)
			if err != nil {
				return nil, err
			}
			allocations = append(allocations, allocation)
		}
	}
	return allocations, nil
}

// parseResponse decodes the message by hand, because kubelet's Go package would
// bring gRPC into the shim.
func parseResponse(message []byte) (allocation request.Allocation, err error) {
	const envsField, mountsField = 1, 2
	fields, err := delimitedFields(message)
	if err != nil {
		return allocation, err
	}
	for _, entry := range fields[envsField] {
		key, value, err := pair(entry)
		if err != nil {
			return allocation, err
		}
		allocation.Env = append(allocation.Env, key+"="+value)
	}
	for _, entry := range fields[mountsField] {
		containerPath, hostPath, err := pair(entry)
		if err != nil {
			return allocation, err
		}
		allocation.Mounts = append(allocation.Mounts, specs.Mount{Destination: containerPath, Source: hostPath})
	}
	return allocation, nil
}

// pair returns the strings in the fields 1 and 2 of a message.
func pair(message []byte) (first, second string, err error) {
	fields, err := delimitedFields(message)
	for _, value := range fields[1] {
		first = string(value)
	}
	for _, value := range fields[2] {
		second = string(value)
	}
	return first, second, err
}

// delimitedFields returns a message's strings and submessages by field number.
func delimitedFields(message []byte) (map[protowire.Number][][]byte, error) {
	fields := map[protowire.Number][][]byte{}
	for len(message) > 0 {
		number, kind, length := protowire.ConsumeField(message)
		if length < 0 {
			return nil, protowire.ParseError(length)
		}
		if kind == protowire.BytesType {
			_, _, tagLength := protowire.ConsumeTag(message)
			value, _ := protowire.ConsumeBytes(message[tagLength:])
			fields[number] = append(fields[number], value)
		}
		message = message[length:]
	}
	return fields, nil
}
