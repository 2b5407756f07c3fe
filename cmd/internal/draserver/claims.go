package draserver

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/containerd/log"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"nvshim/cmd/internal/text"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

const (
	// prepareWait is how long a call may wait for a device. kubelet gives up after 45 seconds, and the
	// pod's event would then not name the cause.
	prepareWait   = 35 * time.Second
	sweepInterval = 10 * time.Minute
)

// PrepareResourceClaims answers for each claim by itself.
func (s *server) PrepareResourceClaims(ctx context.Context, claims []*resourceapi.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	ctx, cancel := context.WithTimeout(ctx, prepareWait)
	defer cancel()
	answers := map[types.UID]kubeletplugin.PrepareResult{}
	for _, c := range claims {
		devices, err := s.prepare(ctx, c)
		if err != nil {
			log.L.WithField("claim", c.Namespace+"/"+c.Name).Warnf("cannot prepare the claim: %s", text.Printable(err.Error()))
		}
		answers[c.UID] = kubeletplugin.PrepareResult{Devices: devices, Err: err}
	}
	return answers, nil
}

func (s *server) prepare(ctx context.Context, c *resourceapi.ResourceClaim) ([]kubeletplugin.Device, error) {
	allocation := c.Status.Allocation.Devices
	results := slices.DeleteFunc(slices.Clone(allocation.Results), func(r resourceapi.DeviceRequestAllocationResult) bool { return r.Driver != claim.Driver })
	own := claim.Claim{Ref: claim.Ref{UID: string(c.UID), Namespace: c.Namespace, Name: c.Name}}
	for _, r := range results {
		// A pod that names its node skips the scheduler, and can bring a claim that was allocated elsewhere.
		if r.Pool != s.config.NodeName {
			return nil, problem.Causef("the claim's device %s is on the node %s", r.Device, r.Pool).Remedyf("let the scheduler place the pod")
		}
		own.Results = append(own.Results, resultOf(r))
	}
	if err := checkConfigs(allocation.Config, results); err != nil {
		return nil, err
	}
	names, err := s.node.Prepare(ctx, own)
	if err != nil {
		return nil, err
	}
	var devices []kubeletplugin.Device
	for i, r := range results {
		devices = append(devices, kubeletplugin.Device{Requests: []string{r.Request}, PoolName: r.Pool, DeviceName: r.Device, ShareID: r.ShareID, CDIDeviceIDs: names[i : i+1]})
	}
	return devices, nil
}

func resultOf(r resourceapi.DeviceRequestAllocationResult) claim.Result {
	result := claim.Result{Device: r.Device, Admin: r.AdminAccess != nil && *r.AdminAccess}
	result.ToleratesFault = slices.ContainsFunc(r.Tolerations, func(t resourceapi.DeviceToleration) bool {
		return t.Key == "" || strings.HasPrefix(t.Key, claim.Driver+"/")
	})
	if r.ShareID != nil {
		memory := r.ConsumedCapacity[memoryCapacity]
		result.ShareID, result.ShareBytes = string(*r.ShareID), uint64(max(0, memory.Value()))
	}
	return result
}

// UnprepareResourceClaims needs neither the API server nor the GPUs' driver.
func (s *server) UnprepareResourceClaims(_ context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	answers := map[types.UID]error{}
	for _, c := range claims {
		answers[c.UID] = s.node.Unprepare(string(c.UID))
	}
	return answers, nil
}

// keepSweeping removes the records of the claims that were deleted while the node was down.
func (s *server) keepSweeping(ctx context.Context) {
	isGone := func(ref claim.Ref) bool {
		ctx, cancel := context.WithTimeout(ctx, apiTimeout)
		defer cancel()
		c, err := s.api.ResourceV1().ResourceClaims(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
		return apierrors.IsNotFound(err) || (err == nil && (string(c.UID) != ref.UID || c.Status.Allocation == nil))
	}
	for ctx.Err() == nil {
		if err := s.node.Sweep(isGone); err != nil {
			log.L.WithError(err).Warn("cannot remove the record of a deleted claim")
		}
		select {
		case <-ctx.Done():
		case <-time.After(sweepInterval):
		}
	}
}
