package shim

import (
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"nvshim/shim/internal/options"
)

func TestStartReadsTheInputOfEveryContainerd(t *testing.T) {
	packed, err := anypb.New(&runcoptions.Options{ShimCgroup: "/shims"})
	require.NoError(t, err)
	call := invocation{namespace: "ns", id: "id"}
	bootstrap := &bootapi.BootstrapParams{InstanceID: "id", Namespace: "ns", Extensions: []*bootapi.Extension{{Value: packed}}}
	for _, c := range []struct {
		name       string
		message    proto.Message
		modern     bool
		shimCgroup string
	}{
		{"containerd 2.3 and later send the options inside BootstrapParams", bootstrap, true, "/shims"},
		{"earlier versions send the options alone", packed, false, "/shims"},
		{"earlier versions may send nothing", nil, false, ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			input, err := proto.Marshal(c.message)
			require.NoError(t, err)
			params, modern := parseStartInput(call, input)
			require.Equal(t, c.modern, modern)
			decoded, err := options.Decode(params.GetExtensions()[0].GetValue())
			require.NoError(t, err)
			require.Equal(t, c.shimCgroup, decoded.ShimCgroup)
		})
	}
}

func TestOfManyStartsOneReplacesADeadSocket(t *testing.T) {
	t.Chdir(t.TempDir())
	socket := socketPath("s/socket")
	require.NoError(t, socket.bindUnlessLive(func(*os.File) error { return nil }))
	require.FileExists(t, string(socket), "its daemon has died")

	var daemons atomic.Int32
	var starts sync.WaitGroup
	for range 20 {
		starts.Go(func() {
			assert.NoError(t, socket.bindUnlessLive(func(inherited *os.File) error {
				daemons.Add(1)
				listener, err := net.FileListener(inherited)
				t.Cleanup(func() { _ = listener.Close() })
				return err
			}))
		})
	}
	starts.Wait()
	require.EqualValues(t, 1, daemons.Load())
}

func TestAFailedSpawnLeavesNoSocket(t *testing.T) {
	t.Chdir(t.TempDir())
	require.EqualError(t, socketPath("socket").bindUnlessLive(func(*os.File) error { return errors.New("no daemon") }), "no daemon")
	require.NoFileExists(t, "socket")
}
