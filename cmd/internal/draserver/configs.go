package draserver

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	strictjson "sigs.k8s.io/json"

	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// The opaque config of NVIDIA's driver. Ours accepts what asks for the GPU's default behaviour, which
// is time-slicing at the default interval, and refuses the rest by name.
const (
	configVersion      = "resource.nvidia.com/v1beta1"
	gpuKind, migKind   = "GpuConfig", "MigDeviceConfig"
	removeFromManifest = "remove it from the claim or its DeviceClass"
)

type deviceConfig struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Sharing    *struct {
		Strategy    string `json:"strategy"`
		TimeSlicing *struct {
			Interval string `json:"interval"`
		} `json:"timeSlicingConfig"`
		MPS *json.RawMessage `json:"mpsConfig"`
	} `json:"sharing"`
}

// checkConfigs fails unless the driver can do what the config of each result asks for. A claim's
// entry overrides its class's, and a later entry an earlier one. Entries are not merged.
func checkConfigs(entries []resourceapi.DeviceAllocationConfiguration, results []resourceapi.DeviceRequestAllocationResult) error {
	inForce := make([]deviceConfig, len(results))
	for _, source := range []resourceapi.AllocationConfigSource{resourceapi.AllocationConfigSourceClass, resourceapi.AllocationConfigSourceClaim} {
		for _, entry := range entries {
			if entry.Source != source || entry.Opaque == nil || entry.Opaque.Driver != claim.Driver {
				continue
			}
			config, err := parseConfig(entry.Opaque.Parameters.Raw)
			if err != nil {
				return err
			}
			for i, r := range results {
				isNamed := slices.Contains(entry.Requests, r.Request) || slices.Contains(entry.Requests, resourceclaim.BaseRequestRef(r.Request))
				fits := (config.Kind == migKind) == strings.Contains(r.Device, "-mig-")
				switch {
				case isNamed && !fits:
					return problem.Causef("a %s cannot apply to the request %s, whose device is %s", config.Kind, r.Request, r.Device).
						Remedyf("use %s for whole GPUs, and %s for MIG devices", gpuKind, migKind)
				case isNamed || (fits && len(entry.Requests) == 0):
					inForce[i] = config
				}
			}
		}
	}
	for _, config := range inForce {
		if err := config.checkSupported(); err != nil {
			return err
		}
	}
	return nil
}

func parseConfig(raw []byte) (deviceConfig, error) {
	var config deviceConfig
	unknownFields, err := strictjson.UnmarshalStrict(raw, &config)
	switch {
	case err == nil && config.Kind != gpuKind && config.Kind != migKind:
		return config, problem.Causef("config of the kind %.80q is not supported", config.Kind).Remedyf(removeFromManifest)
	case err == nil && config.APIVersion != configVersion:
		return config, problem.Causef("%s of the apiVersion %.80q is not supported", config.Kind, config.APIVersion).Remedyf("write %s", configVersion)
	case err != nil || len(unknownFields) > 0:
		return config, problem.Causef("the config for %s is invalid (%.300s)", claim.Driver, errors.Join(append(unknownFields, err)...).Error()).
			Remedyf("correct the claim or its DeviceClass")
	}
	return config, nil
}

func (c deviceConfig) checkSupported() error {
	switch sharing := c.Sharing; {
	case sharing == nil:
		return nil
	case sharing.Strategy == "MPS" || sharing.MPS != nil:
		return problem.Causef("the sharing strategy MPS is not supported").Remedyf("remove it, and request capacity.requests.memory for a share of a GPU")
	case sharing.Strategy != "TimeSlicing":
		return problem.Causef("the sharing strategy %.80q is not supported", sharing.Strategy).Remedyf("write TimeSlicing, or " + removeFromManifest)
	case sharing.TimeSlicing != nil && sharing.TimeSlicing.Interval != "" && sharing.TimeSlicing.Interval != "Default":
		return problem.Causef("the timeSlicingConfig.interval %.80q is not supported", sharing.TimeSlicing.Interval).Remedyf("write Default, or " + removeFromManifest)
	default:
		return nil
	}
}
