package shim

import (
	"context"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// dial returns a connection that the listener has yet to accept.
func dial(t *testing.T) (net.Conn, net.Listener) {
	t.Chdir(t.TempDir()) // A socket's path has to be short.
	listener, err := net.Listen("unix", "socket")
	require.NoError(t, err)
	conn, err := net.Dial("unix", "socket")
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = conn.Close(), listener.Close() })
	return conn, listener
}

// serve gives a server two methods, starts it, and returns a connection to it.
func serve(t *testing.T, server *ttrpc.Server) net.Conn {
	server.RegisterService("test", &ttrpc.ServiceDesc{Methods: map[string]ttrpc.Method{
		"Succeed": func(context.Context, func(any) error) (any, error) { return &emptypb.Empty{}, nil },
		"Fail": func(context.Context, func(any) error) (any, error) {
			return nil, fmt.Errorf("it: %w", errdefs.ErrNotFound)
		},
	}})
	conn, listener := dial(t)
	go func() { _ = server.Serve(t.Context(), listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return conn
}

// dialServer returns a function that calls a method of a new server.
func dialServer(t *testing.T, gate *replyGate) func(method string) error {
	server, err := newServer(gate, func() {})
	require.NoError(t, err)
	client := ttrpc.NewClient(serve(t, server))
	t.Cleanup(func() { _ = client.Close() })
	return func(method string) error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		return client.Call(ctx, "test", method, &emptypb.Empty{}, &emptypb.Empty{})
	}
}

// ttrpc's reader answers an unknown method itself, and holds the gate until the writer has
// taken that answer. A gate that stopped the writer would deadlock here.
func TestKnownAndUnknownCallsDoNotDeadlock(t *testing.T) {
	call := dialServer(t, &replyGate{limit: time.Hour})
	var callers errgroup.Group
	for _, c := range []struct {
		method string
		code   codes.Code
	}{{"Succeed", codes.OK}, {"Fail", codes.NotFound}, {"Unknown", codes.Unimplemented}} {
		callers.Go(func() error {
			for range 1000 {
				if code := status.Code(call(c.method)); code != c.code {
					return fmt.Errorf("%s gave %s", c.method, code)
				}
			}
			return nil
		})
	}
	require.NoError(t, callers.Wait())
}

// midDispatch returns a connection whose reader has read some input and not yet asked for
// more. ttrpc's reader is in that state until it has recorded a call.
func midDispatch(t *testing.T, gate *replyGate) net.Conn {
	far, listener := dial(t)
	near, err := listener.Accept()
	require.NoError(t, err)
	conn, _, err := gate.Handshake(t.Context(), near)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = far.Write([]byte{1})
	require.NoError(t, err)
	_, err = conn.Read(make([]byte, 1))
	require.NoError(t, err)
	return conn
}

func TestRepliesWaitUntilTheReaderAsksForMore(t *testing.T) {
	gate := &replyGate{limit: time.Hour}
	conn, call, answered := midDispatch(t, gate), dialServer(t, gate), make(chan error, 1)
	go func() { answered <- call("Succeed") }()
	select {
	case err := <-answered:
		t.Fatalf("the call ended too early, with %v", err)
	case <-time.After(100 * time.Millisecond):
	}
	go func() { _, _ = conn.Read(make([]byte, 1)) }()
	require.NoError(t, <-answered)
}

func TestAStuckReaderDelaysRepliesOnlyUntilTheLimit(t *testing.T) {
	gate := &replyGate{limit: dispatchLimit}
	call, begun := dialServer(t, gate), time.Now()
	conn := midDispatch(t, gate)
	require.NoError(t, call("Succeed"))
	require.GreaterOrEqual(t, time.Since(begun), dispatchLimit)

	// When the reader comes back, it must not release the gate a second time.
	require.NoError(t, conn.Close())
	_, err := conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, net.ErrClosed)
	require.NoError(t, call("Succeed"))
}
