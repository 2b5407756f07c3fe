package deviceplugin

import (
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/moby/sys/atomicwriter"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host/kubelet"
)

// heldAs takes words such as "gpu=GPU-a::0".
func heldAs(words string) heldIDs {
	held := heldIDs{}
	for word := range strings.FieldsSeq(words) {
		name, id, _ := strings.Cut(word, "=")
		held[kubelet.Unit{Resource: resourcePrefix + name, ID: id}] = true
	}
	return held
}

func TestADeviceThatIsHeldUnderAnOldIDIsWithheld(t *testing.T) {
	all := gpus(3)
	all[2].MIGEnabled, all[2].MIG = true, []device.MIGDevice{{UUID: "MIG-a", Profile: "1g.5gb"}, {Index: 1, UUID: "MIG-b", Profile: "1g.5gb"}}
	whole, mixed := Config{MIGStrategy: MIGNone}, Config{MIGStrategy: MIGMixed}
	for _, c := range []struct {
		claim           string
		config          Config
		held, unhealthy string
	}{
		{"a current id withholds nothing", whole, "gpu=GPU-a", ""},
		{"more replicas withhold nothing", shared(4), "gpu=GPU-a::1", ""},
		{"a device that has left withholds nothing", whole, "gpu=GPU-z::0 mig-2g.10gb=MIG-z", ""},
		{"a replica withholds the exclusive GPU", whole, "gpu=GPU-b::3", "GPU-b"},
		{"an exclusive GPU withholds its replicas", shared(2), "gpu=GPU-b", "GPU-b::0 GPU-b::1"},
		{"a dropped replica withholds only the free ones", shared(2), "gpu=GPU-a::3 gpu=GPU-a::0", "GPU-a::1"},
		{"the same id under another name is withheld", whole, "a100=GPU-a", "GPU-a"},
		{"a whole GPU withholds its MIG devices", mixed, "gpu=GPU-c", "MIG-a MIG-b"},
		{"a MIG device withholds its whole GPU", whole, "mig-1g.5gb=MIG-b", "GPU-c"},
		{"a MIG device does not withhold its neighbour", mixed, "gpu=MIG-b::0", "MIG-b"},
	} {
		t.Run(c.claim, func(t *testing.T) {
			o, held := offerOf(c.config, all), heldAs(c.held)
			o.withhold(held)
			var unhealthy []string
			for _, resource := range slices.Sorted(maps.Keys(o.resources)) {
				for _, u := range o.resources[resource] {
					err := o.checkNotHeld(held, resource, []string{u.id})
					require.Equal(t, u.healthy, err == nil, u.id)
					if !u.healthy {
						unhealthy = append(unhealthy, u.id)
					}
				}
			}
			require.Equal(t, c.unhealthy, strings.Join(unhealthy, " "))
		})
	}
}

func TestAnExclusiveIDIsNotPassedOnWhileItsGPUHasAnOldHolder(t *testing.T) {
	o, held := offerOf(shared(0), gpus(2)), heldAs("gpu=GPU-a gpu=GPU-a::0")
	o.withhold(held)
	require.True(t, o.resources[GPUResource][0].healthy)
	require.Equal(t, []string{"GPU-b"}, o.prefer(GPUResource, []string{"GPU-a", "GPU-b"}, nil, 1, false))
	require.ErrorContains(t, o.checkNotHeld(held, GPUResource, []string{"GPU-a"}), "a pod still holds GPU-a::0 as nvidia.com/gpu")
}

func (p runningPlugin) writeCheckpoint(content string) {
	require.NoError(p.t, atomicwriter.WriteFile(p.inKubeletsFolder("kubelet_internal_checkpoint"), []byte(content), 0o600))
}

func checkpointHolding(id string) string {
	return fmt.Sprintf(`{"Data":{"PodDeviceEntries":[{"ResourceName":"nvidia.com/gpu","DeviceIDs":{"-1":[%q]}}]}}`, id)
}

func TestTheOfferFollowsTheCheckpoint(t *testing.T) {
	p := startPlugin(t, shared(2))
	kubelet := p.startKubelet()
	p.states <- stateOf(gpus(2))
	c := kubelet.accept()
	c.awaitHealth("HHHH")
	p.updates <- Update{Config: shared(0)}
	c.awaitHealth("HH")

	// kubelet records an allocation that the plugin answered just before the update.
	p.writeCheckpoint(checkpointHolding("GPU-b::1"))
	_, err := c.allocate("GPU-b")
	require.ErrorContains(t, err, "a pod still holds GPU-b::1")
	c.awaitHealth("HU")
	p.awaitReadiness("")

	p.updates <- Update{Config: shared(2)}
	c.awaitHealth("HHHH")

	p.writeCheckpoint(`{"Data":`)
	c.awaitHealth("UUUU")
	p.awaitReadiness("cannot tell which GPUs kubelet allocated")
	require.NoError(t, os.Remove(p.inKubeletsFolder("kubelet_internal_checkpoint")))
	c.awaitHealth("HHHH")
}

// fakePodResources answers that one container holds the id, unless that is empty.
type fakePodResources struct {
	podresources.UnimplementedPodResourcesListerServer
	id    atomic.Pointer[string]
	calls atomic.Int32
}

func (f *fakePodResources) List(context.Context, *podresources.ListPodResourcesRequest) (*podresources.ListPodResourcesResponse, error) {
	f.calls.Add(1)
	devices := []*podresources.ContainerDevices{{ResourceName: GPUResource, DeviceIds: strings.Fields(*f.id.Load())}}
	return &podresources.ListPodResourcesResponse{
		PodResources: []*podresources.PodResources{{Containers: []*podresources.ContainerResources{{Devices: devices}}}},
	}, nil
}

func TestKubeletIsAskedOnlyAsOftenAsNeeded(t *testing.T) {
	t.Chdir(t.TempDir())
	listener, err := net.Listen("unix", "pods.sock")
	require.NoError(t, err)
	fake, grpcServer := &fakePodResources{}, grpc.NewServer()
	fake.id.Store(new("GPU-a::0"))
	podresources.RegisterPodResourcesListerServer(grpcServer, fake)
	go func() { _ = grpcServer.Serve(listener) }()
	defer grpcServer.Stop()

	p, s := newPlugin(Config{PodResourcesSocket: "pods.sock"}), &server{repeatNow: make(chan struct{}, 1)}
	p.servers[GPUResource], p.checkpoint.held = s, heldAs("gpu=GPU-a::0")
	o := offerOf(shared(0), gpus(1))
	p.awaitHolders(o)
	require.Zero(t, fake.calls.Load(), "nothing is withheld")

	o.withhold(p.checkpoint.held)
	p.awaitHolders(o)
	p.awaitHolders(o)
	require.EqualValues(t, 1, fake.calls.Load())
	require.Empty(t, s.repeatNow, "the holder still runs")

	afterInterval := func() {
		p.checkpoint.asked = p.checkpoint.asked.Add(-pruneInterval)
		p.awaitHolders(o)
	}
	fake.id.Store(new(""))
	afterInterval()
	require.Len(t, s.repeatNow, 1, "a list makes kubelet write its checkpoint")
	<-s.repeatNow
	afterInterval()
	require.Empty(t, s.repeatNow, "an id that stays is an init container's")

	grpcServer.Stop()
	afterInterval()
	require.Contains(t, p.warnings["holders"][0], "correct --pod-resources-socket")
}
