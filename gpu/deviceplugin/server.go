package deviceplugin

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/internal/host/kubelet"
	"nvshim/internal/claim"
	"nvshim/internal/fileid"
)

const (
	registerTimeout = 5 * time.Second
	// When any plugin of a resource disconnects, kubelet marks all devices of that resource as
	// unhealthy, even if our plugin has just replaced the other one. So the list is repeated.
	firstRepeat, laterRepeats = time.Second, 30 * time.Second
	// maxReceiveBytes replaces gRPC's 4 MiB for what kubelet sends us. A request for a preferred
	// allocation can name each of MaxUnits twice, and the list of pods covers every resource.
	maxReceiveBytes = 64 << 20
)

// server serves one resource, from one registration with kubelet until the next.
type server struct {
	api.UnimplementedDevicePluginServer
	resource      string
	offer         *atomic.Pointer[offer]
	kubeletSocket string

	grpc    *grpc.Server
	sockets sockets
	// kubelet identifies kubelet's socket as it was at registration.
	kubelet fileid.ID
	// nvidiaSockets are the sockets of NVIDIA's plugin that have been seen since the registration.
	nvidiaSockets map[string]bool
	// dropped is set when kubelet has stopped listening.
	dropped atomic.Bool
	// repeatNow holds at most one request to send the list again.
	repeatNow chan struct{}
}

func startServer(ctx context.Context, resource string, o *atomic.Pointer[offer], kubeletSocket string) (*server, error) {
	s := &server{
		resource: resource, offer: o, kubeletSocket: kubeletSocket, kubelet: fileid.Of(kubeletSocket),
		nvidiaSockets: map[string]bool{}, repeatNow: make(chan struct{}, 1),
	}
	if s.kubelet == (fileid.ID{}) {
		return nil, fmt.Errorf("waiting for kubelet to create %s", kubeletSocket)
	}
	var err error
	s.sockets, err = openSockets(filepath.Dir(kubeletSocket), resource)
	if err != nil {
		return nil, err
	}
	s.grpc = grpc.NewServer(grpc.MaxRecvMsgSize(maxReceiveBytes))
	api.RegisterDevicePluginServer(s.grpc, s)
	go func() { _ = s.grpc.Serve(s.sockets.endpoint.listener) }()
	// The connections of plugins that look for the claim must be accepted, or they would pile up.
	go func() { _ = s.grpc.Serve(s.sockets.claim.listener) }()

	if err := s.register(ctx); err != nil {
		s.stop()
		// kubelet's answer can quote the socket's random name, which would make each attempt look
		// new to the log and to the status file.
		cause := strings.ReplaceAll(err.Error(), filepath.Base(s.sockets.endpoint.path), "nvshim.*.sock")
		return nil, fmt.Errorf("cannot register %s with kubelet: %s", resource, cause)
	}
	log.L.Infof("registered %s with kubelet", resource)
	return s, nil
}

func dial(socket string) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix:"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReceiveBytes)))
}

func (s *server) register(ctx context.Context) error {
	conn, err := dial(s.kubeletSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	_, err = api.NewRegistrationClient(conn).Register(ctx, &api.RegisterRequest{
		Version: api.Version, Endpoint: filepath.Base(s.sockets.endpoint.path), ResourceName: s.resource, Options: pluginOptions(),
	})
	return err
}

// mustRegisterAgain reports whether kubelet may have forgotten this server. A restart of kubelet
// replaces its socket and removes ours. And when NVIDIA's plugin leaves, kubelet drops whichever
// plugin serves the same resource.
func (s *server) mustRegisterAgain() bool {
	present, _ := filepath.Glob(filepath.Join(filepath.Dir(s.kubeletSocket), "nvidia*.sock"))
	for _, socket := range present {
		s.nvidiaSockets[socket] = true
	}
	nvidiasPluginLeft := len(present) < len(s.nvidiaSockets)
	restarted := fileid.Of(s.kubeletSocket) != s.kubelet || !s.sockets.inPlace()
	return s.dropped.Load() || nvidiasPluginLeft || restarted
}

func (s *server) stop() {
	s.sockets.close()
	s.grpc.Stop()
}

// repeatList sends kubelet the list of devices, even if it has not changed.
func (s *server) repeatList() {
	select {
	case s.repeatNow <- struct{}{}:
	default:
	}
}

func pluginOptions() *api.DevicePluginOptions {
	return &api.DevicePluginOptions{GetPreferredAllocationAvailable: true}
}

func (*server) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return pluginOptions(), nil
}

func (s *server) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	defer s.dropped.Store(true)
	var sent *api.ListAndWatchResponse
	repeat := time.NewTimer(firstRepeat)
	defer repeat.Stop()
	for {
		o := s.offer.Load()
		list := listOf(o.resources[s.resource])
		if !proto.Equal(list, sent) {
			if err := stream.Send(list); err != nil {
				return err
			}
			sent = list
		}
		select {
		case <-o.replaced:
		case <-s.repeatNow:
			sent = nil
		case <-repeat.C:
			sent = nil
			repeat.Reset(laterRepeats)
		case <-stream.Context().Done():
			return nil
		}
	}
}

func listOf(units []unit) *api.ListAndWatchResponse {
	list := &api.ListAndWatchResponse{}
	for _, u := range units {
		entry := &api.Device{ID: u.id, Health: api.Unhealthy}
		if u.healthy {
			entry.Health = api.Healthy
		}
		if u.GPU.NUMANode != nil {
			entry.Topology = &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: int64(*u.GPU.NUMANode)}}}
		}
		list.Devices = append(list.Devices, entry)
	}
	return list
}

func (s *server) GetPreferredAllocation(_ context.Context, r *api.PreferredAllocationRequest) (*api.PreferredAllocationResponse, error) {
	o := s.offer.Load()
	response := &api.PreferredAllocationResponse{}
	for _, c := range r.GetContainerRequests() {
		ids := o.prefer(s.resource, c.GetAvailableDeviceIDs(), c.GetMustIncludeDeviceIDs(), int(c.GetAllocationSize()), o.allocator.config.Pack)
		response.ContainerResponses = append(response.ContainerResponses, &api.ContainerPreferredAllocationResponse{DeviceIDs: ids})
	}
	return response, nil
}

func (s *server) Allocate(_ context.Context, r *api.AllocateRequest) (*api.AllocateResponse, error) {
	o := s.offer.Load()
	response := &api.AllocateResponse{}
	for _, c := range r.GetContainerRequests() {
		answer, err := s.allocate(o, c.GetDevicesIds())
		if err != nil {
			log.L.WithError(err).Warn("refused an allocation")
			return nil, status.Error(codes.InvalidArgument, err.Error())
		}
		response.ContainerResponses = append(response.ContainerResponses, answer)
	}
	return response, nil
}

func (s *server) allocate(o *offer, ids []string) (*api.ContainerAllocateResponse, error) {
	held, err := kubelet.Dir(filepath.Dir(s.kubeletSocket)).HeldUnits()
	byClaims, claimsErr := heldByClaims(claim.Folder(o.allocator.config.HealthFile))
	if err := cmp.Or(err, claimsErr); err != nil {
		return nil, err
	}
	if err := o.checkNotHeld(union(held, byClaims), s.resource, ids); err != nil {
		return nil, err
	}
	return o.allocator.allocate(o, s.resource, ids)
}

func (*server) PreStartContainer(context.Context, *api.PreStartContainerRequest) (*api.PreStartContainerResponse, error) {
	return &api.PreStartContainerResponse{}, nil
}
