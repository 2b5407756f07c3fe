package draserver

import (
	"context"
	"strings"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// apiTimeout bounds the driver's own calls to the API server.
const apiTimeout = 20 * time.Second

// features are the optional parts of DRA that the cluster has.
type features struct {
	taints, shares bool
	// confusesDevices is set if the scheduler has the fault that paddingFor works around.
	confusesDevices bool
	// lacksClass is set if the DeviceClass of whole GPUs does not exist, and lacksResourceName if it
	// does not stand for an extended resource.
	lacksClass, lacksResourceName bool
}

// detectFeatures asks the API server what it would store of a slice. With a feature gate off it drops
// that feature's fields without an error, and a faulty GPU whose taint was dropped would get new pods.
// The dry run also shows early whether the driver has the right to publish.
func (s *server) detectFeatures(ctx context.Context) (features, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if _, err := s.api.CoreV1().Nodes().Get(ctx, s.config.NodeName, metav1.GetOptions{}); err != nil {
		return features{}, problem.Causef("cannot get the driver's Node (%w)", err).Remedyf("check NODE_NAME, the driver's rights, and that the API server is up")
	}
	trial := &resourceapi.ResourceSlice{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "trial-"},
		Spec: resourceapi.ResourceSliceSpec{
			Driver: claim.Driver, NodeName: &s.config.NodeName, Pool: resourceapi.ResourcePool{Name: s.config.NodeName, ResourceSliceCount: 1},
			Devices: []resourceapi.Device{{Name: "trial", AllowMultipleAllocations: new(true), Taints: taintsOf(claim.Device{Fault: "trial"})}},
		},
	}
	stored, err := s.api.ResourceV1().ResourceSlices().Create(ctx, trial, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	if apierrors.IsNotFound(err) {
		return features{}, problem.Causef("the cluster does not serve resource.k8s.io/v1").Remedyf("upgrade it to Kubernetes 1.34 or later, or use the device plugin")
	}
	if err != nil {
		return features{}, problem.Causef("cannot publish the node's devices (%w)", err).Remedyf("check the driver's rights, and that the API server is up")
	}
	var f features
	for _, device := range stored.Spec.Devices {
		f.taints, f.shares = len(device.Taints) > 0, device.AllowMultipleAllocations != nil
	}
	server, err := s.api.Discovery().ServerVersionWithContext(ctx)
	if err != nil {
		return features{}, problem.Causef("cannot get the cluster's version (%w)", err).Remedyf("check that the API server is up")
	}
	f.confusesDevices = f.shares && strings.HasPrefix(server.GitVersion, "v1.34.")
	// The class matters only for a message, so the driver can do without the right to read it.
	class, err := s.api.ResourceV1().DeviceClasses().Get(ctx, claim.Driver, metav1.GetOptions{})
	f.lacksClass, f.lacksResourceName = apierrors.IsNotFound(err), err == nil && class.Spec.ExtendedResourceName == nil
	return f, nil
}

// missing says what does not work on this cluster. sharing is the operator's choice.
func (f features) missing(sharing bool) []string {
	var missing []string
	if sharing && !f.shares {
		missing = append(missing, "the feature gate DRAConsumableCapacity is off, so GPUs are offered whole")
	}
	if !f.taints {
		missing = append(missing, "the feature gate DRADeviceTaints is off, so a faulty GPU is withdrawn and not tainted")
	}
	if f.lacksClass {
		missing = append(missing, "the DeviceClass "+claim.Driver+" does not exist, so no claim can name it")
	}
	if f.lacksResourceName {
		missing = append(missing, "the feature gate DRAExtendedResource is off or the DeviceClass "+claim.Driver+" has no extendedResourceName, so a pod that requests nvidia.com/gpu gets no claim")
	}
	return missing
}
