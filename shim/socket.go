package shim

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const addressScheme = "unix://"

// socketPath is where one group of containers has its task service.
type socketPath string

// socketFor includes the runtime's name, which the stock shim does not. Otherwise
// a container would join the daemon of a pod that began under another runtime, and
// run there without its edits.
func socketFor(dir string, call invocation, group string) socketPath {
	sum := sha256.Sum256([]byte(filepath.Join(call.runtime, call.address, call.namespace, group)))
	return socketPath(fmt.Sprintf("%s/%x", dir, sum))
}

func (s socketPath) address() string {
	return addressScheme + string(s)
}

// bindUnlessLive does nothing if a daemon serves the socket. Otherwise it binds
// the socket and hands it to spawn.
func (s socketPath) bindUnlessLive(spawn func(listener *os.File) error) error {
	if err := os.MkdirAll(filepath.Dir(string(s)), 0o700); err != nil {
		return err
	}
	listener, err := s.bind()
	if listener == nil {
		return err
	}
	defer listener.Close()

	file, err := listener.File()
	if err != nil {
		return err
	}
	defer file.Close()
	if err := os.Chmod(string(s), 0o600); err != nil {
		return err
	}
	if err := spawn(file); err != nil {
		return err
	}
	listener.SetUnlinkOnClose(false)
	return nil
}

// bind returns no listener and no error if the socket is live.
func (s socketPath) bind() (*net.UnixListener, error) {
	unlock, err := s.lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	if live, err := s.removeIfDead(); live || err != nil {
		return nil, err
	}
	return net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: string(s)})
}

// lock keeps others from taking a socket for dead between its bind and its
// listen, and from removing one that has just replaced a dead one.
func (s socketPath) lock() (unlock func(), err error) {
	dir, err := os.Open(filepath.Dir(string(s)))
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		_ = dir.Close()
		return nil, fmt.Errorf("lock %s: %w", dir.Name(), err)
	}
	return func() { _ = dir.Close() }, nil
}

// removeIfDead must be called with the lock held.
func (s socketPath) removeIfDead() (live bool, err error) {
	conn, err := net.Dial("unix", string(s))
	if err == nil {
		return true, conn.Close()
	}
	if errors.Is(err, unix.ECONNREFUSED) {
		err = os.Remove(string(s))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return false, err
}
