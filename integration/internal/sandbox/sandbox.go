// Package sandbox runs the current program again, as root on a throwaway copy
// of this machine: new mount, PID, network, IPC, UTS and cgroup namespaces, an
// overlay over the root, and a cgroup subtree of its own. When the program ends,
// so does everything it started, and the machine is as it was.
//
// It isolates honest programs from the machine. It is no security boundary.
package sandbox

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	stageEnv    = "TESTBED_STAGE"
	stageInit   = "init"
	stageInside = "inside"
	stageNested = "nested"
)

// newNamespaces lacks the cgroup namespace, which can be entered only after the cgroups.
const newNamespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS

// Config says how the sandbox differs from the default.
type Config struct {
	// Shared folders of the machine are visible inside, read-only, at the same path.
	// Others are only if they are on the root filesystem and outside /tmp and /run.
	Shared []string
	// Cache is a folder of the machine that is writable inside, at CacheDir. It may be empty.
	Cache string
	// CgroupV2 hides the v1 hierarchies of a machine that has both.
	CgroupV2 bool
	// Devices are character devices of the machine that the sandbox's /dev has too.
	Devices []string
	// KernelMounts keeps what is mounted below the machine's /proc and /sys, so that
	// the kernel looks the same inside. Cgroups and sysctls stay the sandbox's own.
	KernelMounts bool
	// ShowMachine shows the machine's root filesystem, read-only, at MachineRoot.
	ShowMachine bool
	// Disk gives the sandbox an empty folder on the machine's disk, at DiskDir. The sandbox's
	// other files are in memory, and count against the cgroup of the process that wrote them.
	Disk bool
}

// DiskDir is where a sandbox has the folder of Config.Disk.
const DiskDir = "/run/disk"

// CacheDir is where a sandbox has Config.Cache.
const CacheDir = "/var/cache/testbed"

// MachineRoot serves as the lower layer of further overlays. The sandbox's own root
// may not, because the kernel stacks overlays only two deep.
const MachineRoot = "/run/machine"

// setup is what Run tells the sandbox's init.
type setup struct {
	Config
	Cgroups []cgroup
	// DiskSource is the machine's folder behind DiskDir, or "".
	DiskSource string
}

// Inside reports whether this process is the one that Run started.
func Inside() bool {
	return os.Getenv(stageEnv) == stageInside
}

// Run runs the current program with args in a new sandbox. The program must call
// Init first thing.
func Run(ctx context.Context, config Config, args []string, output io.Writer) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("the test bed needs root: use the make targets, which call sudo")
	}
	cgroups, err := createCgroups()
	defer func() { err = errors.Join(err, removeCgroups(cgroups)) }()
	if err != nil {
		return err
	}
	s := setup{Config: config, Cgroups: cgroups}
	if config.Disk {
		// Many machines keep /tmp in memory.
		s.DiskSource, err = os.MkdirTemp("/var/tmp", "nvshim-testbed-")
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(s.DiskSource)) }()
	}

	cmd := exec.CommandContext(ctx, "/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), stageEnv+"="+stageInit, "PATH=/usr/local/bin:"+os.Getenv("PATH")+":/usr/sbin:/sbin", "TMPDIR=/tmp", "XDG_RUNTIME_DIR=")
	cmd.Stdout, cmd.Stderr = output, output
	cmd.Cancel = func() error { return cmd.Process.Signal(unix.SIGTERM) }
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: newNamespaces,
		Pdeathsig:  unix.SIGTERM,
		// The terminal's signals go to the caller alone, which decides whether the sandbox ends.
		Setsid: true,
	}
	encoded, err := json.Marshal(s)
	if err != nil {
		return err
	}
	cmd.Stdin = bytes.NewReader(encoded)
	return cmd.Run()
}

// Init returns at once, except in PID 1 of a sandbox or of a nested system, where it never does.
func Init() {
	if os.Getenv(stageEnv) == stageNested {
		fmt.Fprintln(os.Stderr, "set up the nested system:", beNestedInit())
		os.Exit(1)
	}
	if os.Getenv(stageEnv) != stageInit {
		return
	}
	status, err := beInit()
	if err != nil {
		fmt.Fprintln(os.Stderr, "set up the sandbox:", err)
		status = 1
	}
	os.Exit(status)
}

func beInit() (status int, err error) {
	// Everything below unmounts and overwrites the root that it sees.
	if os.Getpid() != 1 {
		return 0, fmt.Errorf("%s is set outside a sandbox: unset it", stageEnv)
	}
	signals := make(chan os.Signal, 16)
	// Under nohup or in the background, SIGHUP or SIGINT is ignored, and containers would at times
	// inherit that. A signal that is handled here has its default action in the program.
	signal.Notify(signals, unix.SIGCHLD, unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	var s setup
	if err := json.NewDecoder(os.Stdin).Decode(&s); err != nil {
		return 0, err
	}
	// The cgroup namespace is this thread's, and the program is forked from it.
	runtime.LockOSThread()
	unix.Umask(0o022)
	if err := enterCgroups(s.Cgroups); err != nil {
		return 0, err
	}
	if err := leaveCgroupRoot(s.Cgroups); err != nil {
		return 0, err
	}
	if err := buildRoot(s); err != nil {
		return 0, err
	}
	defer thaw(cgroupRoot + "/freezer")
	if err := raiseLoopback(); err != nil {
		return 0, err
	}

	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), stageEnv+"="+stageInside)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	for received := range signals {
		if received != unix.SIGCHLD {
			break
		}
		for {
			var state unix.WaitStatus
			pid, _ := unix.Wait4(-1, &state, unix.WNOHANG, nil)
			if pid == cmd.Process.Pid {
				return state.ExitStatus(), nil
			}
			if pid <= 0 {
				break
			}
		}
	}
	return 1, nil
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
