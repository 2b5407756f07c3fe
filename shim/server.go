package shim

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
)

// dispatchLimit is ample time for ttrpc's reader to record the calls that it has read. A
// reader that takes longer has quit, or is stuck behind a client that does not read.
const dispatchLimit = 100 * time.Millisecond

// newServer returns a ttrpc server that turns error classes into wire codes, and
// calls answered after each call.
func newServer(gate *replyGate, answered func()) (*ttrpc.Server, error) {
	return ttrpc.NewServer(ttrpc.WithServerHandshaker(gate), ttrpc.WithUnaryServerInterceptor(
		func(ctx context.Context, unmarshal ttrpc.Unmarshaler, _ *ttrpc.UnaryServerInfo, method ttrpc.Method) (any, error) {
			defer answered()
			response, err := method(ctx, unmarshal)
			gate.wait()
			return response, errgrpc.ToGRPC(err)
		}))
}

// replyGate holds replies back until ttrpc has recorded their calls. It works around a
// memory leak, https://github.com/containerd/ttrpc/issues/236, and leak_test.go fails once
// ttrpc no longer needs it.
//
// ttrpc 1.2 starts a call's handler, then adds the call to a map, and deletes that entry
// when it sends the reply. If the reply is sent before the entry is added, the entry stays
// as long as the connection, which is a pod's whole life. The goroutine that adds entries
// is the one that reads the connection. So when it asks for more input, every call that it
// has read is recorded.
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

// wait returns when ttrpc has recorded all the calls that have begun.
func (g *replyGate) wait() {
	g.dispatching.Lock()
	defer g.dispatching.Unlock()
}

// gatedConn must be read by one goroutine only.
type gatedConn struct {
	net.Conn
	gate *replyGate
	// expiry releases the gate after its limit. Normally the next Read comes first, stops
	// the timer and releases the gate itself.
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
