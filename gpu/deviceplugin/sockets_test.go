package deviceplugin

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func (p runningPlugin) inKubeletsFolder(name string) string {
	return filepath.Join(filepath.Dir(p.config.KubeletSocket), name)
}

// listenAs stands in for another plugin. Its socket outlasts it, as after a crash.
func (p runningPlugin) listenAs(name string) net.Listener {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: p.inKubeletsFolder(name)})
	require.NoError(p.t, err)
	listener.SetUnlinkOnClose(false)
	p.t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func TestAReleasedPluginAndThisOneNoticeEachOther(t *testing.T) {
	p := startPlugin(t, shared(0))
	kubelet, released := p.startKubelet(), p.listenAs("nvshim-gpu.sock")
	p.states <- stateOf(gpus(1))
	p.awaitReadiness("another nvshim device-plugin serves nvidia.com/gpu")
	require.Empty(t, kubelet.registrations)

	require.NoError(t, released.Close())
	kubelet.accept().awaitHealth("H")
	conn, err := net.Dial("unix", p.inKubeletsFolder("nvshim-gpu.sock"))
	require.NoError(t, err, "a released plugin would not notice this one")
	require.NoError(t, conn.Close())
}

func TestOnlyOurDeadSocketsAreRemoved(t *testing.T) {
	p := startPlugin(t, shared(0))
	dead, kept := []string{"nvshim.0000dead.sock", "nvshim-old.sock"}, []string{"nvshim.0000abcd.sock", "nvshim-other.sock"}
	for _, name := range append(dead, "foreign.sock") {
		require.NoError(t, p.listenAs(name).Close())
	}
	for _, name := range kept {
		p.listenAs(name)
	}
	p.startKubelet()
	p.states <- stateOf(gpus(1))
	p.awaitReadiness("")
	for _, name := range dead {
		require.NoFileExists(t, p.inKubeletsFolder(name))
	}
	for _, name := range append(kept, "foreign.sock") {
		require.FileExists(t, p.inKubeletsFolder(name))
	}
}

func TestTheLongestResourceNameFitsInKubeletsUsualFolder(t *testing.T) {
	const usual = "/var/lib/kubelet/device-plugins"
	resource := resourcePrefix + strings.Repeat("r", 63-len(resourcePrefix))
	t.Chdir(t.TempDir())
	folder := strings.Repeat("f", len(usual))
	require.NoError(t, os.Mkdir(folder, 0o700))
	s, err := openSockets(folder, resource)
	require.NoError(t, err)
	s.close()

	folder = strings.Repeat("f", 90)
	require.NoError(t, os.Mkdir(folder, 0o700))
	_, err = openSockets(folder, GPUResource)
	require.ErrorContains(t, err, "too long for a socket")
	entries, err := os.ReadDir(folder)
	require.NoError(t, err)
	require.Empty(t, entries)
}
