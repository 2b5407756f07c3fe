package shim

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"
	goruntime "runtime"
	"strconv"
	"strings"
	"syscall"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/v2/pkg/schedcore"
	"github.com/moby/sys/atomicwriter"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"nvshim/internal/problem"
	"nvshim/shim/internal/bundle"
	"nvshim/shim/internal/cgroup"
	"nvshim/shim/internal/options"
)

const (
	// addressFile is how containerd 1.x finds the daemon after a restart, and how
	// `delete` finds its socket.
	addressFile      = "address"
	ttrpcAddressEnv  = "TTRPC_ADDRESS"
	defaultSocketDir = "/run/containerd/s"

	// taskAPIVersion is 2 although version 3 has the same messages. With version 3, containerd
	// does not run `start` for the containers of a pod, and up to 2.3.4 it does not run `delete`
	// for them either.
	taskAPIVersion = 2
)

// start is the `start` command. It must write nothing but its reply, because containerd reads
// stdout and stderr as one stream.
func start(call invocation, stdin io.Reader, stdout io.Writer) error {
	input, err := io.ReadAll(stdin)
	if err != nil {
		return err
	}
	params, modern := parseStartInput(call, input)
	spec, err := bundle.ReadSpec(call.bundle)
	if err != nil {
		return err
	}
	socket := socketFor(cmp.Or(params.GetSocketDir(), defaultSocketDir), call, spec.Group(call.id))

	// Record the address first, so that `delete` finds the socket even if a later step fails.
	if err := atomicwriter.WriteFile(filepath.Join(call.bundle, addressFile), []byte(socket.address()), 0o644); err != nil {
		return problem.Causef("cannot record the shim's address (%w)", err).Remedyf("make room in containerd's state directory")
	}
	err = socket.bindUnlessLive(func(listener *os.File) error { return spawnDaemon(call, params, listener) })
	if err != nil {
		return err
	}
	if modern {
		result := &bootapi.BootstrapResult{Version: taskAPIVersion, Protocol: "ttrpc", Address: socket.address()}
		// Declare that the shim handles no special mounts. Otherwise containerd 2.4 runs -info to
		// ask.
		if err := result.AddExtension(&types.MountCapabilities{}); err != nil {
			return err
		}
		return reply(stdout, result)
	}
	_, err = io.WriteString(stdout, socket.address())
	return err
}

// parseStartInput decodes the input of `start`. containerd 2.3 and later (modern) send
// BootstrapParams, and earlier versions send the runtime's options or nothing. Options also decode
// as BootstrapParams without an error, so the input counts as modern only if it has the right id
// and namespace.
func parseStartInput(call invocation, input []byte) (params *bootapi.BootstrapParams, modern bool) {
	params = &bootapi.BootstrapParams{}
	if proto.Unmarshal(input, params) == nil && params.GetInstanceID() == call.id && params.GetNamespace() == call.namespace {
		return params, true
	}
	params = &bootapi.BootstrapParams{}
	packed := new(anypb.Any)
	if proto.Unmarshal(input, packed) == nil {
		params.Extensions = []*bootapi.Extension{{Value: packed}}
	}
	return params, false
}

// spawnDaemon starts the daemon, as the second fork of a double fork. When this process exits, the
// daemon becomes a child of PID 1, and holds none of containerd's pipes.
func spawnDaemon(call invocation, params *bootapi.BootstrapParams, listener *os.File) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	args := []string{self, "-namespace", call.namespace, "-id", call.id, "-address", call.address, "-bundle", call.bundle}
	if call.debug {
		args = append(args, "-debug")
	}
	if address := params.GetContainerdTtrpcAddress(); address != "" {
		if err := os.Setenv(ttrpcAddressEnv, address); err != nil {
			return err
		}
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()

	// The core-scheduling cookie is inherited from the forking thread.
	goruntime.LockOSThread()
	defer goruntime.UnlockOSThread()
	if os.Getenv("SCHED_CORE") != "" {
		if err := schedcore.Create(schedcore.ProcessGroup); err != nil {
			return fmt.Errorf("enable core scheduling: %w", err)
		}
	}
	// os.StartProcess would fork one extra time, to test whether the kernel has pidfds.
	pid, err := syscall.ForkExec(self, args, &syscall.ProcAttr{
		Dir:   call.bundle,
		Env:   os.Environ(),
		Files: []uintptr{null.Fd(), null.Fd(), null.Fd(), listener.Fd()},
		Sys:   &syscall.SysProcAttr{Setpgid: true},
	})
	if err != nil {
		return fmt.Errorf("start the shim daemon: %w", err)
	}
	if err := configureDaemon(pid, params); err != nil {
		_ = syscall.Kill(pid, syscall.SIGKILL)
		_, _ = syscall.Wait4(pid, nil, 0, nil)
		return err
	}
	return nil
}

// configureDaemon moves the daemon to the cgroup that the options name, and sets its OOM score.
func configureDaemon(pid int, params *bootapi.BootstrapParams) error {
	for _, extension := range params.GetExtensions() {
		// Leave bad options for Create to report, because Create's errors reach the user in full.
		decoded, err := options.Decode(extension.GetValue())
		if err != nil || decoded.ShimCgroup == "" {
			continue
		}
		if err := cgroup.Join(decoded.ShimCgroup, pid); err != nil {
			return problem.Causef("cannot move the shim to its cgroup (%w)", err).Remedyf("create it, or correct the ShimCgroup option")
		}
	}

	// The daemon inherited containerd's score. Add one, so that the OOM killer picks the daemon
	// before containerd.
	path := "/proc/" + strconv.Itoa(pid) + "/oom_score_adj"
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	score, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return fmt.Errorf("parse %s: %w", path, err)
	}
	const highestScore = 1000
	return os.WriteFile(path, []byte(strconv.Itoa(min(score+1, highestScore))), 0)
}
