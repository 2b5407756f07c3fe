// Package kubelet reads from kubelet's checkpoint which devices it has allocated to a container.
package kubelet

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
)

// DefaultDir is where kubelet meets device plugins, whatever its --root-dir is.
const DefaultDir = "/var/lib/kubelet/device-plugins"

// CheckpointName is the name of the checkpoint in a Dir.
const CheckpointName = "kubelet_internal_checkpoint"

// Dir is the folder in which kubelet meets device plugins.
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

func (d Dir) checkpointPath() string {
	return filepath.Join(string(d), CheckpointName)
}

// HealthyDevices counts the healthy devices of each resource. The result is empty if the
// checkpoint is unreadable.
func (d Dir) HealthyDevices() map[string]int {
	offered, _ := d.Offered()
	counts := map[string]int{}
	for resource, ids := range offered {
		counts[resource] = len(ids)
	}
	return counts
}

// Offered returns the ids of the healthy devices of each resource. kubelet keeps them in the
// checkpoint for five minutes after their plugin has gone.
func (d Dir) Offered() (map[string][]string, error) {
	var file struct {
		Data struct{ RegisteredDevices map[string][]string }
	}
	content, err := os.ReadFile(d.checkpointPath())
	if err == nil {
		err = json.Unmarshal(content, &file)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, d.unreadable(err)
	}
	return file.Data.RegisteredDevices, nil
}

// Allocations returns what each device plugin answered for the container. kubelet replaces the
// checkpoint atomically, and does so before it creates the container.
func (d Dir) Allocations(podUID, container string) ([]request.Answer, error) {
	entries, err := d.entries()
	if err != nil {
		return nil, err
	}
	answers, err := answersFor(entries, podUID, container)
	if err != nil {
		return nil, d.unreadable(err)
	}
	return answers, nil
}

func answersFor(entries []entry, podUID, container string) ([]request.Answer, error) {
	var answers []request.Answer
	for _, entry := range entries {
		if entry.PodUID != podUID || entry.ContainerName != container {
			continue
		}
		answer, err := parseResponse(entry.AllocResp)
		if err != nil {
			return nil, err
		}
		answer.Resource, answer.DeviceIDs = entry.ResourceName, entry.ids()
		answers = append(answers, answer)
	}
	return answers, nil
}

// AnswersByPod returns the answers for all containers, by the UID of their pod. It can include pods
// that have finished.
func (d Dir) AnswersByPod() (map[string][]request.Answer, error) {
	entries, err := d.entries()
	answers := map[string][]request.Answer{}
	for _, e := range entries {
		own, err := answersFor([]entry{e}, e.PodUID, e.ContainerName)
		if err != nil {
			return nil, d.unreadable(err)
		}
		answers[e.PodUID] = append(answers[e.PodUID], own...)
	}
	return answers, err
}

// HeldUnits returns the set of allocated units. It can include those of pods that have finished.
func (d Dir) HeldUnits() (map[Unit]bool, error) {
	entries, err := d.entries()
	held := map[Unit]bool{}
	for _, entry := range entries {
		for _, id := range entry.ids() {
			held[Unit{Resource: entry.ResourceName, ID: id}] = true
		}
	}
	return held, err
}

// entry is one container's allocation of one resource.
type entry struct {
	PodUID, ContainerName, ResourceName string
	// DeviceIDs is keyed by NUMA node.
	DeviceIDs map[string][]string
	// AllocResp is the plugin's ContainerAllocateResponse, in protobuf.
	AllocResp []byte
}

func (e entry) ids() []string {
	return slices.Concat(slices.Collect(maps.Values(e.DeviceIDs))...)
}

func (d Dir) entries() ([]entry, error) {
	file, err := os.Open(d.checkpointPath())
	// kubelet first writes the file when a plugin registers.
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, d.unreadable(err)
	}
	defer file.Close()
	entries, err := parse(file)
	if err != nil {
		return nil, d.unreadable(err)
	}
	return entries, nil
}

func (d Dir) unreadable(err error) error {
	return problem.Causef("cannot tell which GPUs kubelet allocated, because %s is unreadable (%w)", d.checkpointPath(), err).
		Remedyf("drain the node, remove the file and restart kubelet")
}

// parse stops reading after the pods' entries. The list of registered devices follows them, and
// with many replicas it has megabytes.
func parse(checkpoint io.Reader) ([]entry, error) {
	decoder := json.NewDecoder(checkpoint)
	hasData, err := seek(decoder, "Data")
	if !hasData {
		return nil, cmp.Or(err, errors.New("it has no Data"))
	}
	if hasEntries, err := seek(decoder, "PodDeviceEntries"); !hasEntries {
		return nil, err
	}
	var entries []entry
	err = decoder.Decode(&entries)
	return entries, err
}

// seek enters the next value, which must be an object, and stops before the value of key. It
// reports false if the object has no such key.
func seek(decoder *json.Decoder, key string) (bool, error) {
	if token, err := decoder.Token(); token != json.Delim('{') {
		return false, cmp.Or(err, errors.New("an object is missing"))
	}
	for {
		name, err := decoder.Token()
		if err != nil || name == key || name == json.Delim('}') {
			return name == key, err
		}
		if err := decoder.Decode(new(json.RawMessage)); err != nil {
			return false, err
		}
	}
}
