package deviceplugin

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"

	"nvshim/internal/fileid"
	"nvshim/internal/problem"
)

// maxSocketPath leaves room for a NUL in the kernel's sockaddr_un.
const maxSocketPath = len(unix.RawSockaddrUnix{}.Path) - 1

// sockets are the two sockets of one registration.
type sockets struct {
	// endpoint is the socket that kubelet is told of. It has a new name each time, because kubelet
	// 1.37 refuses a name while it has not seen the last stream of that name end. The refusal also
	// makes it lose track of that stream, and so refuse the name until it restarts.
	endpoint socket
	// claim is named after the resource, and tells other nvshim plugins that the resource is taken.
	// Earlier releases serve kubelet under that name, and look for it too.
	claim socket
}

func openSockets(folder, resource string) (sockets, error) {
	removeDeadSockets(folder)
	claim, err := listen(filepath.Join(folder, "nvshim-"+path.Base(resource)+".sock"))
	if errors.Is(err, unix.EADDRINUSE) {
		return sockets{}, problem.Causef("another nvshim device-plugin serves %s", resource).Remedyf("stop one of the two")
	}
	if err != nil {
		return sockets{}, fmt.Errorf("cannot serve %s: %w", resource, err)
	}
	endpoint, err := listen(filepath.Join(folder, fmt.Sprintf("nvshim.%08x.sock", rand.Uint32())))
	if err != nil {
		claim.close()
		return sockets{}, fmt.Errorf("cannot serve %s: %w", resource, err)
	}
	return sockets{endpoint: endpoint, claim: claim}, nil
}

// removeDeadSockets removes what killed plugins have left behind.
func removeDeadSockets(folder string) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		if ours, _ := filepath.Match(`nvshim[.\-]*.sock`, entry.Name()); !ours {
			continue
		}
		name := filepath.Join(folder, entry.Name())
		conn, err := net.Dial("unix", name)
		if err == nil {
			_ = conn.Close()
		} else if errors.Is(err, unix.ECONNREFUSED) {
			_ = os.Remove(name)
		}
	}
}

func (s sockets) inPlace() bool {
	return s.endpoint.inPlace() && s.claim.inPlace()
}

func (s sockets) close() {
	s.endpoint.close()
	s.claim.close()
}

type socket struct {
	listener *net.UnixListener
	path     string
	id       fileid.ID
}

func listen(path string) (socket, error) {
	// The messages leave out the path, whose random part would make each attempt look new to the log.
	folder := filepath.Dir(path)
	if len(path) > maxSocketPath {
		return socket{}, problem.Causef("the path %s is too long for a socket", folder).Remedyf("give --kubelet-socket a shorter path")
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	if err != nil {
		return socket{}, problem.Causef("cannot create a socket in %s (%w)", folder, rootCause(err)).Remedyf("run the plugin as root")
	}
	listener.SetUnlinkOnClose(false)
	return socket{listener: listener, path: path, id: fileid.Of(path)}, nil
}

// inPlace reports whether the path still leads to this socket.
func (s socket) inPlace() bool {
	return s.id != fileid.ID{} && fileid.Of(s.path) == s.id
}

// close removes the socket while it still listens. A closed one could be taken for dead and replaced
// by another plugin between the check and the removal.
func (s socket) close() {
	if s.inPlace() {
		_ = os.Remove(s.path)
	}
	_ = s.listener.Close()
}
