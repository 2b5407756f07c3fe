package fleet

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// Node is one of a fleet. LoadDriver and Reboot must not overlap with other calls.
type Node struct {
	// Name is the node's host name, and its name in Kubernetes.
	Name string

	// number counts from 1, and determines the node's addresses.
	number   int
	kind     Kind
	programs node.Programs
	gates    []cluster.Gate
	system   *sandbox.Nested
}

// Path returns the path by which the test reaches the node's file, until the next Reboot. A
// symbolic link with an absolute target leads out of the node, so follow such links inside Do.
func (n *Node) Path(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", n.system.Pid(), path)
}

// Run runs a command in all of the node's namespaces. It returns the command's output, and an
// error that includes the output.
func (n *Node) Run(name string, args ...string) (string, error) {
	return n.run(nil, append([]string{name}, args...)...)
}

func (n *Node) run(stdin io.Reader, command ...string) (string, error) {
	cmd := exec.Command("nsenter", append([]string{"--all", "--target", strconv.Itoa(n.system.Pid()), "--"}, command...)...)
	cmd.Env = []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=true"}
	cmd.Stdin = stdin
	output, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s on the node %s: %w\n%s", strings.Join(command, " "), n.Name, err, output)
	}
	return string(output), err
}

// Do calls work with the node's files and network, so that package simgpu acts on this node:
//
//	n.Do(func() error { return simgpu.RaiseXid(0, 79) })
//
// work runs on another goroutine, so it must return its failures and not end the test.
func (n *Node) Do(work func() error) error {
	return n.system.Do(work)
}

// LoadDriver installs the simulated driver on a node of the kind WithoutDriver, and loads its module.
func (n *Node) LoadDriver() error {
	n.kind = WithGPUs
	return n.Do(simgpu.Boot)
}

// Import stores the images of one of the sandbox's archives where kubelet finds them.
func (n *Node) Import(archive string) error {
	file, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = n.run(file, "ctr", "--namespace=k8s.io", "images", "import", "--local", "-")
	return err
}

// Pids returns the sandbox's ids for those processes of the node and its pods whose command line,
// joined by spaces, starts with prefix.
func (n *Node) Pids(prefix string) []int {
	return slices.DeleteFunc(n.system.Pids(), func(pid int) bool {
		commandLine, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		return err != nil || !strings.HasPrefix(strings.ReplaceAll(string(commandLine), "\x00", " "), prefix)
	})
}

// Log returns what a unit, such as containerd or kubelet, has logged since the last boot.
func (n *Node) Log(unit string) (string, error) {
	return n.Run("journalctl", "--output=cat", "--all", "--unit="+unit)
}

// Reboot cuts the node's power and boots it again. The disk stays, while /run, /tmp, /dev and the
// simulated hardware start afresh. Reboot returns when the new kubelet has reported to the API
// server, where the pods may still have their old status.
func (n *Node) Reboot() error {
	return n.RebootWith(n.showHardware)
}

// RebootWith is Reboot with other hardware. showHardware runs as in Do, before the node's first process.
func (n *Node) RebootWith(showHardware func() error) error {
	// The kernel would remove the link too, but only some time after the node's last process.
	if _, err := shell.Run("ip", "link", "delete", n.link()); err != nil {
		return err
	}
	if err := n.system.Kill(); err != nil {
		return err
	}
	if err := n.boot(func() error { return errors.Join(simgpu.HideModule(), showHardware()) }); err != nil {
		return err
	}
	bootID, err := os.ReadFile(n.Path(bootIDFile))
	if err != nil {
		return err
	}
	if err := n.awaitContainerd(); err != nil {
		return err
	}
	if _, err := cluster.Kubectl("", "wait", "node/"+n.Name, "--timeout="+bootLimit.String(),
		"--for=jsonpath={.status.nodeInfo.bootID}="+strings.TrimSpace(string(bootID))); err != nil {
		return err
	}
	return cluster.AwaitNodeNamed(n.Name, bootLimit)
}

func (n *Node) awaitContainerd() error {
	for deadline := time.Now().Add(bootLimit); ; time.Sleep(200 * time.Millisecond) {
		_, err := n.Run("systemctl", "is-active", "containerd")
		if err == nil || time.Now().After(deadline) {
			return err
		}
	}
}
