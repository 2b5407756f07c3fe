package hook

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
)

// keepGroups is the annotation that `podman run --group-add keep-groups` sets. It makes crun leave
// the user's groups in place. runc ignores it.
const keepGroups = "run.oci.keep_original_groups"

// checkRootlessAccess fails if a rootless container would start but could not open its GPUs. Such a
// container gets the host's nodes with their owner and mode, but not the groups of the user who
// starts it. The check is in the hook because the hook also runs for containers that use CDI.
// A closed node for displays causes only a warning.
func checkRootlessAccess(bundle string) (warnings []error, err error) {
	var spec ocispec.Spec
	config, err := os.ReadFile(filepath.Join(bundle, "config.json"))
	if err == nil {
		err = json.Unmarshal(config, &spec)
	}
	if err != nil {
		return nil, fmt.Errorf("read the container's spec: %w", err)
	}
	asksForGroups := cmp.Or(spec.Annotations[keepGroups], "0") != "0"
	keepsGroups := asksForGroups && !parentIsRunc()
	denied := deniedNodes(&spec, keepsGroups)
	for _, node := range denied {
		reason := explainDenial(&spec, node, denied, asksForGroups && !keepsGroups)
		if node != host.ModesetPath {
			return nil, reason
		}
		warnings = append(warnings, fmt.Errorf("displays will not work: %w", reason))
	}
	return warnings, nil
}

// explainDenial says why the container may not open node, and how to open all the denied nodes.
func explainDenial(spec *ocispec.Spec, node string, denied []string, runcDropsGroups bool) error {
	const orForAll = "or load the module with NVreg_DeviceFileMode=0666"
	cause := problem.Causef("this user can open %s only through a group, which a rootless container loses", node)
	switch user := spec.Process.User.UID; {
	case host.IsClosed(node):
		return host.Closed(node, denied)
	case runcDropsGroups:
		cause = problem.Causef("%s, and runc cannot keep groups", cause.Cause)
		return cause.Remedyf("use crun (under nvshim-runc, put it first in the runtimes setting), %s", orForAll)
	case spec.OuterUID(user) != 0:
		return problem.Causef("the container's user %d may not open %s", user, node).
			Remedyf("run the container as its root, or with crun and --group-add keep-groups, %s", orForAll)
	default:
		return cause.Remedyf("use Podman with crun and --group-add keep-groups, or %s, %s", host.ACLRemedy(denied), orForAll)
	}
}

// parentIsRunc goes by the name under which the OCI runtime was started.
func parentIsRunc() bool {
	commandLine, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", os.Getppid()))
	program, _, _ := strings.Cut(string(commandLine), "\x00")
	return strings.HasPrefix(filepath.Base(program), "runc")
}

// deniedNodes returns the nodes of the driver that the spec names and that the container's user
// may not open. It asks the kernel, so that ACLs count too.
func deniedNodes(spec *ocispec.Spec, keepsGroups bool) []string {
	// A privileged container has all nodes of the host, but names only those that it was granted.
	named := spec.NamedDevices()
	result := make(chan []string)
	go func() {
		// The thread is never unlocked, so that Go does not reuse it with these ids.
		runtime.LockOSThread()
		takeRealIDsOf(spec, keepsGroups)
		var denied []string
		for _, node := range spec.Linux.Devices {
			number, _ := ocispec.NumberOf(node)
			if strings.HasPrefix(node.Path, "/dev/nvidia") && slices.Contains(named, number) && host.IsClosed(node.Path) {
				denied = append(denied, node.Path)
			}
		}
		result <- denied
	}()
	return <-result
}

// takeRealIDsOf gives the calling thread the real ids and the groups of the container's user.
// Errors are ignored: where the kernel forbids a change, as it does for the groups of a user who
// has no subordinate ids, the container keeps the present value too.
func takeRealIDsOf(spec *ocispec.Spec, keepsGroups bool) {
	user := spec.Process.User
	if !keepsGroups {
		var groups []int
		for _, group := range user.AdditionalGids {
			groups = append(groups, int(spec.OuterGID(group)))
		}
		_ = unix.Setgroups(groups)
	}
	// unix.Setresuid and unix.Setresgid would change every thread.
	const unchanged = ^uintptr(0)
	_, _, _ = unix.RawSyscall(unix.SYS_SETRESGID, uintptr(spec.OuterGID(user.GID)), unchanged, unchanged)
	_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, uintptr(spec.OuterUID(user.UID)), unchanged, unchanged)
}
