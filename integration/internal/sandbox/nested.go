package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/shell"
)

// NestedConfig describes the files of a nested system.
type NestedConfig struct {
	// Disk is a folder below DiskDir that holds the system's changes to the machine's root. A
	// later system with the same Disk finds them again.
	Disk string
	// Binds maps paths of the system to the sandbox's files and folders that appear there.
	Binds map[string]string
}

// Nested is a system inside a sandbox, with namespaces, cgroups and a root of its own, in which
// a real init system can run. It ends with the sandbox at the latest.
type Nested struct {
	init    *exec.Cmd
	orders  io.WriteCloser
	cgroups []cgroup
}

// nestedSetup is the first message to a nested system's PID 1. The second is its command line.
type nestedSetup struct {
	NestedConfig
	Cgroups []cgroup
}

// builtFD is the descriptor on which PID 1 sends one byte when it has built its root.
const builtFD = 3

// StartNested returns a system whose PID 1 waits for Boot, so that the caller can prepare it with
// Do. The sandbox must have Config.ShowMachine and Config.Disk.
func StartNested(config NestedConfig) (*Nested, error) {
	if !Inside() {
		return nil, errors.New("refusing to start a nested system outside the sandbox")
	}
	if err := delegateControllers(); err != nil {
		return nil, err
	}
	cgroups, err := createCgroups()
	if err != nil {
		return nil, err
	}
	built, builtWriter, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer built.Close()
	n := &Nested{init: exec.Command("/proc/self/exe"), cgroups: cgroups}
	n.init.Env = []string{stageEnv + "=" + stageNested}
	n.init.Stderr, n.init.ExtraFiles = os.Stderr, []*os.File{builtWriter}
	n.init.SysProcAttr = &syscall.SysProcAttr{Cloneflags: newNamespaces, Setsid: true}
	n.orders, err = n.init.StdinPipe()
	if err == nil {
		err = n.init.Start()
	}
	builtWriter.Close()
	if err != nil {
		return nil, err
	}
	if err := json.NewEncoder(n.orders).Encode(nestedSetup{NestedConfig: config, Cgroups: cgroups}); err != nil {
		return nil, errors.Join(err, n.Kill())
	}
	if _, err := built.Read(make([]byte, 1)); err != nil {
		return nil, errors.Join(fmt.Errorf("wait for the nested system's root: %w", err), n.Kill())
	}
	return n, nil
}

// Boot replaces PID 1 by a command, which starts with no environment.
func (n *Nested) Boot(command ...string) error {
	return errors.Join(json.NewEncoder(n.orders).Encode(command), n.orders.Close())
}

// Pid returns the id that the system's PID 1 has in the sandbox.
func (n *Nested) Pid() int {
	return n.init.Process.Pid
}

// Pids returns the ids that the system's processes have in the sandbox.
func (n *Nested) Pids() []int {
	var pids []int
	// Every hierarchy has each process once.
	for _, dir := range Cgroups(n.cgroups[0].Dir) {
		members, _ := os.ReadFile(dir + "/cgroup.procs")
		for member := range strings.FieldsSeq(string(members)) {
			pid, _ := strconv.Atoi(member)
			pids = append(pids, pid)
		}
	}
	return pids
}

// Do calls work with the system's files, mounts and network, which the commands that work runs
// have too. Goroutines that work starts do not.
func (n *Nested) Do(work func() error) error {
	result := make(chan error)
	go func() {
		// The thread stays locked, so that Go discards it with this goroutine.
		runtime.LockOSThread()
		err := n.enter()
		if err == nil {
			err = work()
		}
		result <- err
	}()
	return <-result
}

func (n *Nested) enter() error {
	// A thread that shares its root folder with others cannot change its mount namespace.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return fmt.Errorf("unshare the root folder: %w", err)
	}
	// The mount namespace comes last, because it has another /proc.
	for _, kind := range []string{"net", "mnt"} {
		namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/%s", n.Pid(), kind))
		if err != nil {
			return err
		}
		err = unix.Setns(int(namespace.Fd()), 0)
		namespace.Close()
		if err != nil {
			return fmt.Errorf("enter %s: %w", namespace.Name(), err)
		}
	}
	return nil
}

// Kill ends all of the system's processes, as a power cut would.
func (n *Nested) Kill() error {
	if err := n.init.Process.Kill(); err != nil {
		return err
	}
	ended := make(chan struct{})
	go func() {
		_ = n.init.Wait()
		close(ended)
	}()
	for {
		select {
		case <-ended:
			return removeCgroups(n.cgroups)
		case <-time.After(100 * time.Millisecond):
			thaw(filepath.Join(cgroupRoot, "freezer", filepath.Base(n.cgroups[0].Dir)))
		}
	}
}

// beNestedInit returns only if it fails.
func beNestedInit() error {
	if os.Getpid() != 1 {
		return fmt.Errorf("%s is set outside a sandbox: unset it", stageEnv)
	}
	orders := json.NewDecoder(os.Stdin)
	var s nestedSetup
	if err := orders.Decode(&s); err != nil {
		return err
	}
	// The cgroup namespace is this thread's, so this thread must execute the command.
	runtime.LockOSThread()
	if err := enterCgroups(s.Cgroups); err != nil {
		return err
	}
	if err := buildNestedRoot(s); err != nil {
		return err
	}
	if _, err := unix.Write(builtFD, []byte{0}); err != nil {
		return err
	}
	unix.CloseOnExec(builtFD)
	var command []string
	if err := orders.Decode(&command); err != nil {
		return err
	}
	return fmt.Errorf("execute %s: %w", command[0], unix.Exec(command[0], command, nil))
}

func buildNestedRoot(s nestedSetup) error {
	var b rootBuilder
	b.do(raiseLoopback)
	b.do(func() error { return Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") })
	// The overlay must not be volatile. fsync would do nothing then, and the pages that a pod has written
	// would count as its memory.
	upper, work := s.Disk+"/upper", s.Disk+"/work"
	b.do(func() error {
		return errors.Join(os.MkdirAll(work, 0o755), os.MkdirAll(upper, 0o755))
	})
	b.mount("overlay", "/", "overlay", 0, fmt.Sprintf("index=off,xino=on,lowerdir=%s,upperdir=%s,workdir=%s", MachineRoot, upper, work))
	b.systemMounts()
	b.cgroups(setup{Cgroups: s.Cgroups})
	for target, source := range s.Binds {
		if info, err := os.Stat(source); err == nil && !info.IsDir() {
			b.do(func() error { return shell.WriteFile(newRoot+target, "", 0o644) })
		}
		b.mount(source, target, "", unix.MS_BIND, "")
	}
	b.protectKernel(s.Cgroups)
	return b.enter("/")
}

// protectKernel keeps an init system from changing the kernel's settings for the whole machine.
func (b *rootBuilder) protectKernel(cgroups []cgroup) {
	readOnly := func(path string) { b.mount("", path, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "") }
	b.mount(newRoot+"/proc/sys", "/proc/sys", "", unix.MS_BIND, "")
	// These belong to the network namespace, and CNI plugins set them.
	b.mount(newRoot+"/proc/sys/net", "/proc/sys/net", "", unix.MS_BIND, "")
	readOnly("/proc/sys")
	readOnly("/sys")
	// systemd would mount a v1 hierarchy for each controller that has none, which takes that
	// controller away from the machine's v2 hierarchy.
	if cgroups[0].Hierarchy != cgroupRoot {
		readOnly(cgroupRoot)
	}
}
