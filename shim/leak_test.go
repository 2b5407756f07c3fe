package shim

import (
	"encoding/binary"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

const (
	ttrpcModule = "github.com/containerd/ttrpc"
	// slowReaderEnv is set when the test runs again on the slowed copy of ttrpc.
	slowReaderEnv = "TEST_TTRPC_HAS_SLOW_READER"
	gateCanGo     = "see whether ttrpc has fixed https://github.com/containerd/ttrpc/issues/236, " +
		"and if so delete replyGate and its tests, and pass UnixSocketRequireSameUser to the server"
)

// The leak needs ttrpc's reader to be overtaken between two statements, and ttrpc has no hook
// there. So this test runs itself again on a copy of ttrpc whose reader pauses at that point.
func TestTheReplyGateIsStillNeededAndStopsTheLeak(t *testing.T) {
	if os.Getenv(slowReaderEnv) == "" {
		rerunWithSlowReader(t)
		return
	}
	t.Run("ttrpc leaks without the gate", func(t *testing.T) {
		server, err := ttrpc.NewServer()
		require.NoError(t, err)
		client := rawClient{t: t, conn: serve(t, server)}
		// One call is enough unless the machine stalls for the whole of the reader's pause.
		for range 20 {
			if client.callLeaks() {
				return
			}
		}
		t.Fatal("ttrpc no longer leaks, so the workaround can go: " + gateCanGo)
	})
	t.Run("our server does not leak", func(t *testing.T) {
		server, err := newServer(&replyGate{limit: time.Hour}, func() {})
		require.NoError(t, err)
		client := rawClient{t: t, conn: serve(t, server)}
		for range 5 {
			require.False(t, client.callLeaks())
		}
	})
}

func rerunWithSlowReader(t *testing.T) {
	goTool := func(args ...string) string {
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Env = append(os.Environ(), slowReaderEnv+"=1", "CGO_ENABLED=0")
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return strings.TrimSpace(string(output))
	}
	read := func(path string) []byte {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		return content
	}
	dir := t.TempDir()
	copied, modFile := filepath.Join(dir, "ttrpc"), filepath.Join(dir, "go.mod")
	require.NoError(t, os.CopyFS(copied, os.DirFS(goTool("list", "-m", "-f", "{{.Dir}}", ttrpcModule))))

	const record = "streams.Store("
	before, after, found := strings.Cut(string(read(copied+"/server.go")), record)
	require.True(t, found, "ttrpc records its calls in a new way: "+gateCanGo)
	require.NoError(t, os.WriteFile(copied+"/server.go", []byte(before+"time.Sleep(100 * time.Millisecond); "+record+after), 0o600))

	require.NoError(t, os.WriteFile(modFile, read("../go.mod"), 0o600))
	require.NoError(t, os.WriteFile(dir+"/go.sum", read("../go.sum"), 0o600))
	goTool("mod", "edit", "-replace", ttrpcModule+"="+copied, modFile)
	// With -trimpath, the build cache holds although the copy's folder is new each time.
	output := goTool("test", "-modfile", modFile, "-trimpath", "-tags=no_grpc", "-vet=off", "-count=1", "-v", "-run", "^"+t.Name()+"$", ".")
	require.Contains(t, output, "--- PASS: "+t.Name())
}

// rawClient speaks ttrpc's frames itself, to send one that ttrpc's client never would.
type rawClient struct {
	t     *testing.T
	conn  net.Conn
	calls uint32
}

type frameHeader struct {
	Length, Stream uint32
	Type, Flags    uint8
}

// callLeaks makes a call, and reports whether the server still knows its stream afterwards.
func (c *rawClient) callLeaks() bool {
	stream := c.request("Succeed")
	require.Equal(c.t, stream, c.receive())
	// Once this is answered, the server's reader and writer have both finished with the call.
	require.Equal(c.t, c.request("Unknown"), c.receive())

	// The server rejects an empty data frame only if it has forgotten the stream.
	const dataFrame, noData = 3, 4
	c.send(frameHeader{Stream: stream, Type: dataFrame, Flags: noData}, nil)
	next := c.request("Unknown")
	if c.receive() == next {
		return true
	}
	require.Equal(c.t, next, c.receive())
	return false
}

func (c *rawClient) request(method string) (stream uint32) {
	const requestFrame = 1
	payload, err := proto.Marshal(&ttrpc.Request{Service: "test", Method: method})
	require.NoError(c.t, err)
	stream = 2*c.calls + 1
	c.calls++
	c.send(frameHeader{Length: uint32(len(payload)), Stream: stream, Type: requestFrame}, payload)
	return stream
}

func (c *rawClient) send(header frameHeader, payload []byte) {
	frame, err := binary.Append(nil, binary.BigEndian, header)
	require.NoError(c.t, err)
	_, err = c.conn.Write(append(frame, payload...))
	require.NoError(c.t, err)
}

// receive returns the stream of the next frame.
func (c *rawClient) receive() uint32 {
	require.NoError(c.t, c.conn.SetReadDeadline(time.Now().Add(time.Minute)))
	var header frameHeader
	require.NoError(c.t, binary.Read(c.conn, binary.BigEndian, &header))
	_, err := io.CopyN(io.Discard, c.conn, int64(header.Length))
	require.NoError(c.t, err)
	return header.Stream
}
