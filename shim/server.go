package shim

import (
	"context"
	"net"
	"sync"

	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
)

// newServer returns a ttrpc server that turns error classes into wire codes, and
// calls answered after each call.
func newServer(gate *replyGate, answered func()) (*ttrpc.Server, error) {
	return ttrpc.NewServer(ttrpc.WithServerHandshaker(gate), ttrpc.WithUnaryServerInterceptor(
		func(ctx context.Context, unmarshal ttrpc.Unmarshaler, _ *ttrpc.UnaryServerInfo, method ttrpc.Method) (any, error) {
			defer answered()
			response, err := method(ctx, unmarshal)
			gate.pass()
			return response, errgrpc.ToGRPC(err)
		}))
}

// replyGate holds replies back until ttrpc has recorded their calls.
//
// ttrpc 1.2 starts a call's handler first and records the call second. A reply that
// comes in between erases nothing, and the record then lasts as long as the connection,
// which is a pod's whole life. The goroutine that records is the one that reads, so all
// is recorded once that asks for more input.
type replyGate struct {
	// dispatching is read-locked by each connection from the end of one Read to the
	// start of the next.
	dispatching sync.RWMutex
}

// Handshake admits only our own user, and puts the connection under the gate.
func (g *replyGate) Handshake(ctx context.Context, conn net.Conn) (net.Conn, any, error) {
	approved, credentials, err := ttrpc.UnixSocketRequireSameUser().Handshake(ctx, conn)
	if err != nil {
		return nil, nil, err
	}
	return &gatedConn{Conn: approved, gate: g}, credentials, nil
}

// pass returns when all calls that have begun are recorded.
func (g *replyGate) pass() {
	g.dispatching.Lock()
	defer g.dispatching.Unlock()
}

type gatedConn struct {
	net.Conn
	gate *replyGate

	mu      sync.Mutex // guards the rest, since Close comes from another goroutine than Read
	holding bool
	closed  bool
}

func (c *gatedConn) Read(p []byte) (int, error) {
	c.release()
	n, err := c.Conn.Read(p)
	if err == nil {
		c.hold()
	}
	return n, err
}

func (c *gatedConn) Close() error {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.release()
	return c.Conn.Close()
}

func (c *gatedConn) hold() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed {
		c.gate.dispatching.RLock()
		c.holding = true
	}
}

func (c *gatedConn) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.holding {
		c.gate.dispatching.RUnlock()
		c.holding = false
	}
}
