package kubelet

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/fixture"
	"nvshim/gpu/internal/request"
)

func dirWith(t *testing.T, content string) Dir {
	t.Helper()
	dir := t.TempDir()
	fixture.File(t, dir+"/kubelet_internal_checkpoint", content)
	return Dir(dir)
}

func checkpointOf(response []byte) string {
	return fmt.Sprintf(`{"Data":{"PodDeviceEntries":[{"PodUID":"uid","ContainerName":"main","ResourceName":"nvidia.com/gpu",`+
		`"DeviceIDs":{"-1":["GPU-a::0"]},"AllocResp":%q}],"RegisteredDevices":{}},"Checksum":1}`, base64.StdEncoding.EncodeToString(response))
}

func TestAnAllocationIsWhatKubeletsTypesEncoded(t *testing.T) {
	response, err := proto.Marshal(&api.ContainerAllocateResponse{
		Envs:        map[string]string{"A": "b=c"},
		Mounts:      []*api.Mount{{ContainerPath: "/in", HostPath: "/dev/null", ReadOnly: true}},
		Devices:     []*api.DeviceSpec{{ContainerPath: "/dev/nvidia0", HostPath: "/dev/nvidia0"}},
		Annotations: map[string]string{"not": "env"},
		CdiDevices:  []*api.CDIDevice{{Name: "nvidia.com/gpu=0"}},
	})
	require.NoError(t, err)
	dir := dirWith(t, checkpointOf(response))
	allocations, err := dir.Allocations("uid", "main")
	require.NoError(t, err)
	require.Equal(t, []request.Answer{{
		Resource: "nvidia.com/gpu", DeviceIDs: []string{"GPU-a::0"},
		Env: []string{"A=b=c"}, Mounts: []specs.Mount{{Destination: "/in", Source: "/dev/null"}},
		Annotations: map[string]string{"not": "env"}, CDIDevices: []string{"nvidia.com/gpu=0"}, Nodes: []string{"/dev/nvidia0"},
	}}, allocations)

	for _, other := range [][2]string{{"uid", "sidecar"}, {"other", "main"}} {
		allocations, err = dir.Allocations(other[0], other[1])
		require.NoError(t, err)
		require.Empty(t, allocations)
	}
}

func TestOnlyAMissingCheckpointMeansNoAllocation(t *testing.T) {
	allocations, err := Dir(t.TempDir()).Allocations("uid", "main")
	require.NoError(t, err)
	require.Empty(t, allocations)
	for _, content := range []string{"", "{}", `{"Data":`, checkpointOf([]byte{0x0a, 0x05, 0x01})} {
		_, err := dirWith(t, content).Allocations("uid", "main")
		require.ErrorContains(t, err, "is unreadable", content)
	}
}

// FuzzCheckpoint compares the streaming reader with a reading of the whole file.
func FuzzCheckpoint(f *testing.F) {
	f.Add(checkpointOf(nil))
	f.Add(`{"Checksum":1,"Data":{"RegisteredDevices":{"a":["b"]},"PodDeviceEntries":[{"PodUID":"other","ContainerName":"main"}]}}`)
	f.Add(`{"Data":{"PodDeviceEntries":null}}`)
	f.Fuzz(func(t *testing.T, content string) {
		entries, parseErr := parse(strings.NewReader(content))
		answers, err := answersFor(entries, "uid", "main")
		err = errors.Join(parseErr, err)
		// kubelet writes each key once, and in this spelling.
		var file struct {
			Data struct {
				PodDeviceEntries []struct{ PodUID, ContainerName string }
			}
		}
		folded := strings.ToLower(strings.ToUpper(content))
		once := func(key string) bool {
			return strings.Count(folded, strings.ToLower(key)) == 1 && strings.Contains(content, key)
		}
		if err != nil || !once(`"Data"`) || !once(`"PodDeviceEntries"`) || strings.Contains(content, `\`) || json.Unmarshal([]byte(content), &file) != nil {
			return
		}
		own := 0
		for _, entry := range file.Data.PodDeviceEntries {
			if entry.PodUID == "uid" && entry.ContainerName == "main" {
				own++
			}
		}
		require.Len(t, answers, own)
		for _, uuid := range request.NewAllocation(answers).UUIDs {
			require.True(t, device.IsUUID(uuid), uuid)
		}
	})
}

// FuzzResponse compares the hand-written decoder with kubelet's own.
func FuzzResponse(f *testing.F) {
	seed, err := proto.Marshal(&api.ContainerAllocateResponse{
		Envs: map[string]string{"A": "b"}, Mounts: []*api.Mount{{ContainerPath: "/in", HostPath: "/out", ReadOnly: true}},
		Annotations: map[string]string{"c": "d"}, CdiDevices: []*api.CDIDevice{{Name: "e"}},
	})
	require.NoError(f, err)
	f.Add(seed)
	f.Fuzz(func(t *testing.T, message []byte) {
		answer, err := parseResponse(message)
		var expected api.ContainerAllocateResponse
		if proto.Unmarshal(message, &expected) != nil {
			return
		}
		require.NoError(t, err)
		require.True(t, maps.Equal(expected.Annotations, answer.Annotations))
		for key, value := range expected.Envs {
			require.Contains(t, answer.Env, key+"="+value)
		}
		require.Len(t, answer.Mounts, len(expected.Mounts))
		for i, mount := range expected.Mounts {
			require.Equal(t, specs.Mount{Destination: mount.ContainerPath, Source: mount.HostPath}, answer.Mounts[i])
		}
		require.Len(t, answer.CDIDevices, len(expected.CdiDevices))
		for i, cdiDevice := range expected.CdiDevices {
			require.Equal(t, cdiDevice.Name, answer.CDIDevices[i])
		}
	})
}
