// Package rootless tells whether this process lacks the powers of the host's root, and where such
// a process may store things.
package rootless

import (
	"os"
	"path/filepath"

	"github.com/moby/sys/userns"
	"golang.org/x/sys/unix"
)

// Active reports whether this process belongs to an ordinary user. That includes the children of
// a rootless engine, which have user id 0 in a user namespace. The root of a system container,
// such as LXC's, is in a user namespace too, but owns its root folder, and so counts as root.
func Active() bool {
	return os.Geteuid() != 0 || (!isOwnFolder("/") && userns.RunningInUserNS())
}

// RuntimeDir returns the user's folder for files that last until a reboot. It returns "" if there
// is none, as in a cron job, or if the variable still names somebody else's folder, as after su.
func RuntimeDir() string {
	dir := os.Getenv("XDG_RUNTIME_DIR")
	if !filepath.IsAbs(dir) || !isOwnFolder(dir) {
		return ""
	}
	return dir
}

func isOwnFolder(path string) bool {
	var stat unix.Stat_t
	return unix.Stat(path, &stat) == nil && int(stat.Uid) == os.Geteuid()
}
