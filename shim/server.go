package shim

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
)

// dispatchLimit is ample for a reader to record what it has read. One that takes longer
// is stuck behind a client that does not read, or has quit.
const dispatchLimit = 100 * time.Millisecond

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
	limit time.Duration
	// dispatching is read-locked by each connection from the end of one Read to the
	// start of the next, and for no longer than limit.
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

// gatedConn must be read by one goroutine only.
type gatedConn struct {
	net.Conn
	gate *replyGate
	// expiry ends the hold on the gate, unless Read stops it and does so itself.
	expiry *time.Timer
}

func (c *gatedConn) Read(p []byte) (int, error) {
	if c.expiry != nil && c.expiry.Stop() {
		c.gate.dispatching.RUnlock()
	}
	n, err := c.Conn.Read(p)
	if err == nil {
		c.gate.dispatching.RLock()
		c.expiry = time.AfterFunc(c.gate.limit, c.gate.dispatching.RUnlock)
	}
	return n, err
}
