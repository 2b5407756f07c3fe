package deviceplugin

import (
	"context"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/internal/problem"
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

	grpc *grpc.Server
	// socket and kubelet identify the two sockets as they were at registration.
	socket, kubelet fileID
	socketPath      string
	// nvidiaSockets are the sockets of NVIDIA's plugin that have been seen since the registration.
	nvidiaSockets map[string]bool
	// dropped is set when kubelet has stopped listening.
	dropped atomic.Bool
}

// fileID tells a file from an earlier one at the same path.
type fileID struct {
	inode   uint64
	changed unix.Timespec
}

// identify returns the zero value for a missing file.
func identify(path string) fileID {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return fileID{inode: stat.Ino, changed: stat.Mtim}
}

func startServer(ctx context.Context, resource string, o *atomic.Pointer[offer], kubeletSocket string) (*server, error) {
	s := &server{
		resource: resource, offer: o, kubeletSocket: kubeletSocket, kubelet: identify(kubeletSocket), nvidiaSockets: map[string]bool{},
		socketPath: filepath.Join(filepath.Dir(kubeletSocket), "nvshim-"+path.Base(resource)+".sock"),
	}
	if s.kubelet == (fileID{}) {
		return nil, fmt.Errorf("waiting for kubelet to create %s", kubeletSocket)
	}
	// If we replaced the socket of a running plugin, the two would replace each other for ever.
	if conn, err := net.Dial("unix", s.socketPath); err == nil {
		_ = conn.Close()
		return nil, problem.Causef("another nvshim device-plugin serves %s", resource).Remedyf("stop one of the two")
	}
	_ = os.Remove(s.socketPath)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: s.socketPath})
	if err != nil {
		return nil, problem.Causef("cannot serve %s (%w)", resource, err).Remedyf("run the plugin as root")
	}
	listener.SetUnlinkOnClose(false)
	s.socket, s.grpc = identify(s.socketPath), grpc.NewServer(grpc.MaxRecvMsgSize(maxReceiveBytes))
	api.RegisterDevicePluginServer(s.grpc, s)
	go func() { _ = s.grpc.Serve(listener) }()

	if err := s.register(ctx); err != nil {
		s.stop()
		return nil, fmt.Errorf("cannot register %s with kubelet: %w", resource, err)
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
		Version: api.Version, Endpoint: filepath.Base(s.socketPath), ResourceName: s.resource, Options: pluginOptions(),
	})
	return err
}

// mustRegisterAgain reports whether kubelet may have forgotten this server. A restart of kubelet
// replaces its socket and removes ours. And when NVIDIA's plugin leaves, kubelet drops whichever
// plugin serves the same resource.
func (s *server) mustRegisterAgain() bool {
	present, _ := filepath.Glob(filepath.Join(filepath.Dir(s.socketPath), "nvidia*.sock"))
	for _, socket := range present {
		s.nvidiaSockets[socket] = true
	}
	nvidiasPluginLeft := len(present) < len(s.nvidiaSockets)
	restarted := identify(s.kubeletSocket) != s.kubelet || identify(s.socketPath) != s.socket
	return s.dropped.Load() || nvidiasPluginLeft || restarted
}

func (s *server) stop() {
	s.grpc.Stop()
	if identify(s.socketPath) == s.socket {
		_ = os.Remove(s.socketPath)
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
		answer, err := o.allocator.allocate(o, s.resource, c.GetDevicesIds())
		if err != nil {
			log.L.WithError(err).Warn("refused an allocation")
			return nil, status.Error(codes.InvalidArgument, err.Error())
		}
		response.ContainerResponses = append(response.ContainerResponses, answer)
	}
	return response, nil
}

func (*server) PreStartContainer(context.Context, *api.PreStartContainerRequest) (*api.PreStartContainerResponse, error) {
	return &api.PreStartContainerResponse{}, nil
}
