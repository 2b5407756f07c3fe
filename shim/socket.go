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

// socketPath is the path of the socket on which a daemon serves one group of containers.
type socketPath string

// socketFor returns the socket of a group. Unlike the stock shim, it hashes the runtime's name
// too. Otherwise a container could join the daemon of a pod that was started with another runtime,
// and would run there without its edits.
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

// bind listens on the socket. If a daemon already listens there, both results are nil.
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

// lock locks the socket's folder. Without the lock, another process could mistake a socket for
// dead between its bind and its listen, or remove a socket that has just replaced a dead one.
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

// removeIfDead removes the socket unless a daemon listens on it. The caller must hold the lock.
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
