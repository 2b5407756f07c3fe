package events

import (
	"context"
	"net"
	"strconv"
	"testing"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// receiver plays containerd. It answers each event as the test says.
type receiver struct {
	topics  chan string
	answers chan error
}

func (r receiver) Forward(ctx context.Context, request *eventsapi.ForwardRequest) (*emptypb.Empty, error) {
	r.topics <- request.GetEnvelope().GetTopic()
	select {
	case err := <-r.answers:
		return &emptypb.Empty{}, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (r receiver) expect(t *testing.T, topic string, answer error) {
	t.Helper()
	require.Equal(t, topic, <-r.topics)
	r.answers <- answer
}

func listen(t *testing.T, path string) receiver {
	t.Helper()
	listener, err := net.Listen("unix", path)
	require.NoError(t, err)
	server, err := ttrpc.NewServer()
	require.NoError(t, err)
	r := receiver{topics: make(chan string, 1), answers: make(chan error)}
	eventsapi.RegisterTTRPCEventsService(server, r)
	go func() { _ = server.Serve(t.Context(), listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return r
}

func socketPath(t *testing.T) string {
	t.Chdir(t.TempDir()) // the absolute path could be too long for a socket
	return "events.sock"
}

func TestEventsKeepTheirOrderThroughAbsenceAndFailure(t *testing.T) {
	path := socketPath(t)
	publisher := NewPublisher("unix://"+path, "test")
	for i := range 1000 {
		publisher.Publish(strconv.Itoa(i), &eventtypes.TaskOOM{})
	}
	closed := make(chan struct{})
	go func() {
		publisher.Close(t.Context())
		close(closed)
	}()

	containerd := listen(t, path)
	for range 6 {
		containerd.expect(t, "0", status.Error(codes.Unavailable, "not yet"))
	}
	containerd.expect(t, "0", nil)
	containerd.expect(t, "1", status.Error(codes.InvalidArgument, "never"))
	for i := 2; i < 1000; i++ {
		containerd.expect(t, strconv.Itoa(i), nil)
	}
	<-closed
	require.NotPanics(t, func() { publisher.Publish("late", &eventtypes.TaskOOM{}) })
}

func TestCloseGivesUpOnAContainerdThatHangs(t *testing.T) {
	path := socketPath(t)
	containerd := listen(t, path)
	publisher := NewPublisher(path, "test")
	publisher.Publish("unanswered", &eventtypes.TaskOOM{})
	require.Equal(t, "unanswered", <-containerd.topics)

	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	publisher.Close(ctx)
	require.Empty(t, containerd.topics, "it was sent again")
}
