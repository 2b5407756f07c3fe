package draserver

import (
	"testing"

	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"nvshim/internal/claim"
)

func TestConfigIsAcceptedOrRefusedByName(t *testing.T) {
	type entries = []resourceapi.DeviceAllocationConfiguration
	raw := func(driver, parameters string, requests ...string) resourceapi.DeviceAllocationConfiguration {
		opaque := &resourceapi.OpaqueDeviceConfiguration{Driver: driver, Parameters: runtime.RawExtension{Raw: []byte(parameters)}}
		return resourceapi.DeviceAllocationConfiguration{
			Source: resourceapi.AllocationConfigSourceClaim, Requests: requests, DeviceConfiguration: resourceapi.DeviceConfiguration{Opaque: opaque},
		}
	}
	config := func(kind, sharing string, requests ...string) resourceapi.DeviceAllocationConfiguration {
		return raw(claim.Driver, `{"apiVersion": "`+configVersion+`", "kind": "`+kind+`", "sharing": `+sharing+`}`, requests...)
	}
	const mps, timeSlicing = `{"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}}`, `{"strategy": "TimeSlicing"}`
	mpsOfClass := config(gpuKind, mps)
	mpsOfClass.Source = resourceapi.AllocationConfigSourceClass
	for _, c := range []struct {
		name    string
		entries entries
		refusal string
	}{
		{"none", nil, ""},
		{"no sharing", entries{config(gpuKind, "null")}, ""},
		{"the default interval", entries{config(gpuKind, `{"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Default"}}`)}, ""},
		{"another driver's", entries{raw("other.example.com", `{"what": 1}`)}, ""},
		{"MPS for a kind of device that the claim lacks", entries{config(migKind, mps)}, ""},
		{"MPS for an alternative that was not chosen", entries{config(gpuKind, mps, "gpu/small")}, ""},
		{"the claim's overrides the class's", entries{config(gpuKind, timeSlicing), mpsOfClass}, ""},
		{"a later one overrides an earlier", entries{config(gpuKind, timeSlicing), config(gpuKind, mps)}, "MPS is not supported"},
		{"MPS in the class", entries{mpsOfClass}, "MPS is not supported"},
		{"MPS for the request", entries{config(gpuKind, mps, "gpu")}, "MPS is not supported"},
		{"MPS for the alternative", entries{config(gpuKind, mps, "gpu/big")}, "MPS is not supported"},
		{"limits of MPS under another strategy", entries{config(gpuKind, `{"strategy": "TimeSlicing", "mpsConfig": {}}`)}, "MPS is not supported"},
		{"another interval", entries{config(gpuKind, `{"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}`)}, `timeSlicingConfig.interval "Long"`},
		{"an unknown strategy", entries{config(gpuKind, `{"strategy": "mps"}`)}, `strategy "mps"`},
		{"an unknown field", entries{config(gpuKind, `{"strategi": "MPS"}`)}, `unknown field "sharing.strategi"`},
		{"passthrough", entries{config("VfioDeviceConfig", "null")}, `kind "VfioDeviceConfig"`},
		{"another version", entries{raw(claim.Driver, `{"apiVersion": "v2", "kind": "GpuConfig"}`)}, `apiVersion "v2"`},
		{"the wrong type", entries{config(gpuKind, "[]")}, "cannot unmarshal array"},
		{"the wrong kind for a request", entries{config(migKind, timeSlicing, "gpu")}, "MigDeviceConfig cannot apply to the request gpu/big"},
	} {
		t.Run(c.name, func(t *testing.T) {
			err := checkConfigs(c.entries, []resourceapi.DeviceRequestAllocationResult{{Request: "gpu/big", Device: "gpu-0"}})
			if c.refusal == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.refusal)
			}
		})
	}
}
