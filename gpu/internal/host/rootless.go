package host

import (
	"errors"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/ocispec"
	"nvshim/internal/problem"
	"nvshim/internal/rootless"
)

// NeedsRootOnce is the remedy for an ordinary user on a host that lacks a module or a node.
const NeedsRootOnce = `run "sudo nvshim probe" once after each boot, or "sudo nvshim install --cdi" to have a service do that`

// ProvideNodes is EnsureNodes for root. An ordinary user cannot create nodes, so for such a user it
// checks that they exist. A rootless container has no device rules, and needs no /dev/char links.
func ProvideNodes(nodes []Node) error {
	if !rootless.Active() {
		return EnsureNodes(kernel.Host, nodes)
	}
	for _, node := range nodes {
		if err := node.checkExists(); err != nil {
			return err
		}
	}
	return nil
}

// CheckUsable returns an error unless each node that a container cannot do without exists, and this
// user may open it. It is meant for ordinary users.
func CheckUsable(nodes ...Node) error {
	var paths []string
	for _, node := range nodes {
		if err := node.checkExists(); err != nil && !node.IsOptional() {
			return err
		}
		if node.DRMLink == "" {
			paths = append(paths, node.Path)
		}
	}
	return CheckAccess(paths...)
}

// CheckUsable returns an error unless the node exists and this user may open it, even if a
// container could do without it.
func (n Node) CheckUsable() error {
	if err := n.checkExists(); err != nil || !IsClosed(n.Path) {
		return err
	}
	return Closed(n.Path, []string{n.Path})
}

// IsOptional reports whether CUDA works without the node, so that a container may start without it.
func (n Node) IsOptional() bool {
	return n.DRMLink != "" || n.Path == ModesetPath
}

func (n Node) checkExists() error {
	if n.Path == "" || n.DRMLink != "" || n.IsAt(n.Path) {
		return nil
	}
	missing := problem.Causef("%s is missing or out of date, and only root can create it", n.Path)
	if folder := path.Dir(n.Path); folder == path.Dir(IMEXPath(0)) {
		// Those who can open one channel can share GPU memory, so the channel is for this user alone.
		return missing.Remedyf(`have root run "mkdir -p -m 755 %s; rm -f %s; mknod -m 600 %[2]s c %d %d; chown USER %[2]s"`, folder, n.Path, n.Major, n.Minor)
	}
	return missing.Remedyf(NeedsRootOnce)
}

// CheckAccess returns an error if one of the nodes is closed, unless that is only the node for
// displays.
func CheckAccess(nodes ...string) error {
	for _, node := range nodes {
		if node != ModesetPath && IsClosed(node) {
			return Closed(node, nodes)
		}
	}
	return nil
}

// Closed returns the error for a closed node. Its remedy opens all the wanted nodes.
func Closed(node string, wanted []string) problem.Problem {
	return problem.Causef("this user may not open %s", node).Remedyf("%s", ACLRemedy(wanted))
}

// ACLRemedy says how to open the wanted nodes to one user. It covers each node that is not open to
// everyone, because a node that the user can open through a group is closed to a rootless container.
func ACLRemedy(wanted []string) string {
	restricted := slices.DeleteFunc(slices.Clone(wanted), func(node string) bool {
		stat, exists := statDevice(node)
		return !exists || (stat.Mode&accessTo(node) == accessTo(node) && !IsClosed(node))
	})
	return `have root run "setfacl -m u:USER:rw ` + strings.Join(restricted, " ") + `" (the driver's tools may undo that unless NVreg_ModifyDeviceFiles is 0)`
}

// IsClosed reports whether the mode and the ACL of a node shut out the real user and the groups of
// the calling thread. The node is not opened, so the driver is not involved.
func IsClosed(node string) bool {
	return errors.Is(unix.Access(node, accessTo(node)), unix.EACCES)
}

// accessTo returns the access that programs need to a node, in the bits of a mode's last digit.
func accessTo(node string) uint32 {
	if path.Dir(node) == ocispec.CapabilityFolder {
		// The node of a MIG capability is only ever read.
		return unix.R_OK
	}
	return unix.R_OK | unix.W_OK
}
