package host

import (
	"errors"
	"path"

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

// CheckUsable returns an error unless the node exists and this user may open it. It is meant for
// ordinary users. It passes the nodes that a container can do without.
func (n Node) CheckUsable() error {
	if err := n.checkExists(); err != nil || n.isOptional() {
		return err
	}
	return CheckAccess(n.Path)
}

func (n Node) isOptional() bool {
	return n.Path == "" || n.DRMLink != ""
}

func (n Node) checkExists() error {
	if n.isOptional() || n.IsAt(n.Path) {
		return nil
	}
	missing := problem.Causef("%s is missing or out of date, and only root can create it", n.Path)
	if path.Dir(n.Path) == path.Dir(IMEXPath(0)) {
		return missing.Remedyf(`run "sudo mknod -m 666 %s c %d %d"`, n.Path, n.Major, n.Minor)
	}
	return missing.Remedyf(NeedsRootOnce)
}

// CheckAccess returns an error if the mode and the ACL of a node shut out the real user and the
// groups of the calling thread. The node is not opened, so the driver is not involved.
func CheckAccess(node string) error {
	mode := uint32(unix.R_OK | unix.W_OK)
	if path.Dir(node) == ocispec.CapabilityFolder {
		// The node of a MIG capability is only ever read.
		mode = unix.R_OK
	}
	if !errors.Is(unix.Access(node, mode), unix.EACCES) {
		return nil
	}
	return problem.Causef("this user may not open %s", node).
		Remedyf(`ask the administrator for access to the GPUs' nodes, as with "setfacl -m u:USER:rw %s"`, node)
}
