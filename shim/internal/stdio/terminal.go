package stdio

import (
	"os"
	"time"

	"github.com/containerd/go-runc"
	"golang.org/x/sys/unix"
)

// terminal is the pseudo-terminal that runc made for a process.
type terminal struct {
	master *os.File
	// slave keeps the master readable while the process has closed its terminal
	// in order to reopen it, as init systems do.
	slave *os.File
}

// receiveTerminal reads the terminal's master from the socket, and closes the socket. runc sends
// the master before it exits, so the timeout only guards against a runtime that sends none.
func receiveTerminal(socket *runc.Socket) (*terminal, error) {
	defer socket.Close()
	timeout := time.AfterFunc(clientTimeout, func() { _ = socket.Close() })
	defer timeout.Stop()
	console, err := socket.ReceiveMaster()
	if err != nil {
		return nil, err
	}
	defer console.Close()

	// Make a non-blocking file, because a read of the console's own file could not be interrupted.
	master, err := unix.FcntlInt(console.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(master, true); err != nil {
		_ = unix.Close(master)
		return nil, err
	}
	t := &terminal{master: os.NewFile(uintptr(master), "terminal")}
	// Linux before 4.13 lacks this ioctl. The slave is then not kept open.
	slave, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
	if errno == 0 {
		t.slave = os.NewFile(slave, "terminal slave")
	}
	return t, nil
}
