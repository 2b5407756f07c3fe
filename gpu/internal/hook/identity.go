package hook

import (
	"fmt"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/internal/problem"
)

// writeAsRootOf makes new files belong to the root user of the process whose
// /proc folder is given. Inside a user namespace, files of the host's root appear to
// belong to nobody, and an id-mapped mount refuses writes by the host's root. If the ids
// have to change, the calling goroutine stays locked to its thread.
func writeAsRootOf(process string) error {
	if sharesUserNamespace(process) {
		return nil
	}
	uid, err := mappedRoot(process, "uid_map")
	if err != nil {
		return err
	}
	gid, err := mappedRoot(process, "gid_map")
	if err != nil {
		return err
	}
	if uid == os.Geteuid() && gid == os.Getegid() {
		return nil
	}

	runtime.LockOSThread()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var capabilities [2]unix.CapUserData
	if err := unix.Capget(&header, &capabilities[0]); err != nil {
		return fmt.Errorf("read capabilities: %w", err)
	}
	if err := unix.Setfsgid(gid); err != nil {
		return fmt.Errorf("write as group %d: %w", gid, err)
	}
	if err := unix.Setfsuid(uid); err != nil {
		return fmt.Errorf("write as user %d: %w", uid, err)
	}
	// Changing from uid 0 cleared CAP_DAC_OVERRIDE. Restore it, because some images ship
	// /usr/bin without write permission.
	if err := unix.Capset(&header, &capabilities[0]); err != nil {
		return fmt.Errorf("restore capabilities: %w", err)
	}
	return nil
}

// sharesUserNamespace reports whether the process is in our user namespace. If so, its
// id maps are of no use, because they show our ids as the parent namespace sees them.
func sharesUserNamespace(process string) bool {
	own, err := os.Readlink("/proc/self/ns/user")
	if err != nil {
		return os.IsNotExist(err) // The kernel has no user namespaces.
	}
	other, _ := os.Readlink(process + "/ns/user")
	return other == own
}

// mappedRoot returns the host's id for id 0 in a uid_map or gid_map.
func mappedRoot(process, mapName string) (int, error) {
	mapPath := process + "/" + mapName
	content, err := os.ReadFile(mapPath)
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(content)) {
		var inside, outside int
		_, err := fmt.Sscan(line, &inside, &outside)
		if err == nil && inside == 0 {
			return outside, nil
		}
	}
	return 0, problem.Causef("%s does not map id 0", mapPath).Remedyf("give the container's user namespace a root user")
}
