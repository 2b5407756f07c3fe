package deviceplugin

import (
	"context"
	"errors"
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
)

const (
	registerTimeout = 5 * time.Second
	// When any plugin of a resource disconnects, kubelet takes all its devices for
	// unhealthy, even if ours has just succeeded it. So the list is repeated.
	firstRepeat, laterRepeats = time.Second, 30 * time.Second
)

// server serves one resource to one life of kubelet.
type server struct {
	api.UnimplementedDevicePluginServer
	resource  string
	board     *board
	allocator allocator

	grpc *grpc.Server
	// socket and kubelet identify the two sockets as they were at registration.
	socket, kubelet socketID
	socketPath      string
	// rivals are the sockets of NVIDIA's plugin that have been seen since.
	rivals map[string]bool
	// dropped is set when kubelet has stopped listening.
	dropped atomic.Bool
}

type socketID struct {
	inode   uint64
	changed unix.Timespec
}

// identify returns the zero value for a missing socket.
func identify(path string) socketID {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return socketID{inode: stat.Ino, changed: stat.Mtim}
}

func startServer(ctx context.Context, resource string, b *board, a allocator) (*server, error) {
	kubeletSocket := a.config.KubeletSocket
	s := &server{
		resource: resource, board: b, allocator: a, kubelet: identify(kubeletSocket), rivals: map[string]bool{},
		socketPath: filepath.Join(filepath.Dir(kubeletSocket), "nvshim-"+path.Base(resource)+".sock"),
	}
	if s.kubelet == (socketID{}) {
		return nil, fmt.Errorf("waiting for kubelet to create %s", kubeletSocket)
	}
	// Taking over from a live plugin would have the two take turns for ever.
	if conn, err := net.Dial("unix", s.socketPath); err == nil {
		return nil, errors.Join(fmt.Errorf("another nvshim device-plugin serves %s: stop one of the two", resource), conn.Close())
	}
	_ = os.Remove(s.socketPath)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: s.socketPath})
	if err != nil {
		return nil, fmt.Errorf("cannot serve %s (%w): run the plugin as root", resource, err)
	}
	listener.SetUnlinkOnClose(false)
	s.socket, s.grpc = identify(s.socketPath), grpc.NewServer()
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
	return grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
}

func (s *server) register(ctx context.Context) error {
	conn, err := dial(s.allocator.config.KubeletSocket)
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

// outlived reports whether it is time to register again: kubelet has restarted, which
// replaces its socket and removes ours, or may have forgotten us with another plugin.
func (s *server) outlived() bool {
	present, _ := filepath.Glob(filepath.Join(filepath.Dir(s.socketPath), "nvidia*.sock"))
	for _, rival := range present {
		s.rivals[rival] = true
	}
	return s.dropped.Load() || len(present) < len(s.rivals) || identify(s.allocator.config.KubeletSocket) != s.kubelet || identify(s.socketPath) != s.socket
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
		o, replaced := s.board.current()
		if list := listOf(o.resources[s.resource]); !proto.Equal(list, sent) {
			if err := stream.Send(list); err != nil {
				return err
			}
			sent = list
		}
		select {
		case <-replaced:
		case <-repeat.C:
			sent = nil
			repeat.Reset(laterRepeats)
		case <-stream.Context().Done():
			return nil
		}
	}
}

func listOf(devices []unit) *api.ListAndWatchResponse {
	list := &api.ListAndWatchResponse{}
	for _, d := range devices {
		entry := &api.Device{ID: d.id, Health: api.Unhealthy}
		if d.healthy {
			entry.Health = api.Healthy
		}
		if d.gpu.NUMANode != nil {
			entry.Topology = &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: int64(*d.gpu.NUMANode)}}}
		}
		list.Devices = append(list.Devices, entry)
	}
	return list
}

func (s *server) GetPreferredAllocation(_ context.Context, r *api.PreferredAllocationRequest) (*api.PreferredAllocationResponse, error) {
	o, _ := s.board.current()
	response := &api.PreferredAllocationResponse{}
	for _, c := range r.GetContainerRequests() {
		ids := o.prefer(s.resource, c.GetAvailableDeviceIDs(), c.GetMustIncludeDeviceIDs(), int(c.GetAllocationSize()), s.allocator.config.Pack)
		response.ContainerResponses = append(response.ContainerResponses, &api.ContainerPreferredAllocationResponse{DeviceIDs: ids})
	}
	return response, nil
}

func (s *server) Allocate(_ context.Context, r *api.AllocateRequest) (*api.AllocateResponse, error) {
	o, _ := s.board.current()
	response := &api.AllocateResponse{}
	for _, c := range r.GetContainerRequests() {
		answer, err := s.allocator.allocate(o, s.resource, c.GetDevicesIds())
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
