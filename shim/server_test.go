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

// dialServer returns a function that calls a method of a new server.
func dialServer(t *testing.T, gate *replyGate) func(method string) error {
	server, err := newServer(gate, func() {})
	require.NoError(t, err)
	server.RegisterService("test", &ttrpc.ServiceDesc{Methods: map[string]ttrpc.Method{
		"Succeed": func(context.Context, func(any) error) (any, error) { return &emptypb.Empty{}, nil },
		"Fail": func(context.Context, func(any) error) (any, error) {
			return nil, fmt.Errorf("it: %w", errdefs.ErrNotFound)
		},
	}})
	conn, listener := dial(t)
	go func() { _ = server.Serve(t.Context(), listener) }()
	client := ttrpc.NewClient(conn)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return func(method string) error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		return client.Call(ctx, "test", method, &emptypb.Empty{}, &emptypb.Empty{})
	}
}

// ttrpc's reader answers unknown methods itself, and waits for its writer to take that answer.
func TestKnownAndUnknownCallsMix(t *testing.T) {
	call := dialServer(t, &replyGate{})
	var callers errgroup.Group
	for method, expected := range map[string]codes.Code{"Succeed": codes.OK, "Fail": codes.NotFound, "Unknown": codes.Unimplemented} {
		callers.Go(func() error {
			for range 1000 {
				if code := status.Code(call(method)); code != expected {
					return fmt.Errorf("%s gave %s", method, code)
				}
			}
			return nil
		})
	}
	require.NoError(t, callers.Wait())
}

func TestRepliesWaitForTheReader(t *testing.T) {
	for name, open := range map[string]func(net.Conn){
		"until it asks for more":      func(conn net.Conn) { _, _ = conn.Read(make([]byte, 1)) },
		"until its connection closes": func(conn net.Conn) { _ = conn.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			// A connection of the test's own stands in for a reader that has not yet recorded its call.
			gate := &replyGate{}
			far, listener := dial(t)
			near, err := listener.Accept()
			require.NoError(t, err)
			reader, _, err := gate.Handshake(t.Context(), near)
			require.NoError(t, err)
			defer reader.Close()
			_, err = far.Write([]byte{1})
			require.NoError(t, err)
			_, err = reader.Read(make([]byte, 1))
			require.NoError(t, err)

			call, answered := dialServer(t, gate), make(chan error, 1)
			go func() { answered <- call("Succeed") }()
			select {
			case err := <-answered:
				t.Fatalf("the call ended too early, with %v", err)
			case <-time.After(100 * time.Millisecond):
			}
			go open(reader)
			require.NoError(t, <-answered)
		})
	}
}
