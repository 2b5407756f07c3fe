package fleet

import (
	"crypto/rand"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// files are what every node has on its disk.
//
//go:embed root
var files embed.FS

const (
	// runcDir is bound as a whole. runc executes itself through an overlay of its folder, which
	// would not show a mount on the file.
	runcDir    = "/usr/local/libexec/runc"
	bootIDFile = "/proc/sys/kernel/random/boot_id"
)

// volumes cannot be on the node's overlay: it cannot hold containerd's snapshots, and kubelet
// cannot measure it.
var volumes = []string{"/var/lib/containerd", "/var/lib/kubelet"}

func (n *Node) disk() string {
	return filepath.Join(sandbox.DiskDir, n.Name)
}

// createVolumes mounts them in the sandbox, so that they outlast a reboot.
func (n *Node) createVolumes() error {
	errs := []error{os.Mkdir(n.disk(), 0o755)}
	for _, volume := range volumes {
		errs = append(errs, sandbox.Mount("tmpfs", n.disk()+volume, "tmpfs", 0, "mode=755"))
	}
	return errors.Join(errs...)
}

// boot starts the node's systemd. It calls prepare inside the node first.
func (n *Node) boot(prepare func() error) error {
	kubelet, err := exec.LookPath("kubelet")
	if err != nil {
		return err
	}
	binds := map[string]string{
		"/usr/local/bin/kubelet":     kubelet,
		"/usr/local/bin/containerd":  n.programs.Containerd + "/containerd",
		"/usr/local/bin/ctr":         n.programs.Containerd + "/ctr",
		node.StockShim:               filepath.Join(n.programs.Containerd, filepath.Base(node.StockShim)),
		runcDir:                      n.programs.Runc,
		"/opt/cni/bin":               cluster.CNIDir(),
		"/etc/kubernetes/kubeconfig": cluster.Kubeconfig,
		sandbox.CacheDir:             sandbox.CacheDir,
	}
	for _, volume := range volumes {
		binds[volume] = n.disk() + volume
	}
	n.system, err = sandbox.StartNested(sandbox.NestedConfig{Disk: n.disk(), Binds: binds})
	if err != nil {
		return err
	}
	if err := n.connect(); err != nil {
		return err
	}
	if err := n.Do(func() error { return errors.Join(prepare(), coverKernel()) }); err != nil {
		return err
	}
	// Without these capabilities, nothing on the node can change the machine's modules, clock or logs.
	return n.system.Boot("/usr/bin/env", "container=testbed",
		"setpriv", "--bounding-set=-sys_module,-sys_time,-sys_boot,-sys_rawio,-syslog,-audit_control,-audit_read",
		systemd, "--unit=multi-user.target", "--log-target=journal")
}

// install turns a copy of the machine into a node.
func (n *Node) install() error {
	if err := errors.Join(node.RemoveMachinesOwn(), simgpu.HideDriver(), removeMachinesServices()); err != nil {
		return err
	}
	root, err := fs.Sub(files, "root")
	if err != nil {
		return err
	}
	errs := []error{
		os.RemoveAll("/etc/kubernetes/kubelet.yaml"),
		os.CopyFS("/", root),
		shell.WriteFile(cluster.KubeletEnvironmentFile, cluster.KubeletEnvironment(n.gates), 0o644),
		os.RemoveAll("/etc/cni"),
		shell.WriteFile("/etc/cni/net.d/test.conflist", fmt.Sprintf(networkConfig, n.podSubnet()), 0o644),
		shell.WriteFile("/etc/hostname", n.Name+"\n", 0o644),
		shell.WriteFile("/etc/hosts", fmt.Sprintf("127.0.0.1 localhost\n%s %s\n", n.Address(), n.Name), 0o644),
		shell.WriteFile("/etc/machine-id", fmt.Sprintf("%032x\n", n.number), 0o444),
		shell.Link(node.Runc, runcDir+"/runc"),
		simgpu.WrapRunc(node.Runc),
	}
	if n.kind == WithGPUs {
		errs = append(errs, simgpu.InstallDriver(simgpu.Version, simgpu.LibraryDir()))
	}
	return errors.Join(append(errs, n.showHardware())...)
}

// removeMachinesServices leaves systemd only the node's own units. An ordinary service depends on
// sysinit.target, and the machine's would start udev, set sysctls and load modules.
func removeMachinesServices() error {
	errs := []error{os.RemoveAll("/etc/systemd"), os.RemoveAll("/etc/tmpfiles.d"), os.Mkdir("/etc/tmpfiles.d", 0o755)}
	for _, lib := range []string{"/lib", "/usr/lib", "/usr/local/lib"} {
		for _, dir := range []string{"systemd/system", "systemd/system-generators", "systemd/system.conf.d", "systemd/journald.conf.d", "tmpfiles.d"} {
			errs = append(errs, os.RemoveAll(filepath.Join(lib, dir)))
		}
	}
	return errors.Join(errs...)
}

func (n *Node) showHardware() error {
	switch n.kind {
	case WithGPUs:
		return simgpu.LoadModule(simgpu.Version)
	case WithoutDriver:
		return simgpu.ShowPCIDevices()
	default:
		return os.MkdirAll("/sys/bus/pci/devices", 0o755)
	}
}

// coverKernel gives the node its own copies of what kubelet would share with the machine.
func coverKernel() error {
	id := make([]byte, 16)
	rand.Read(id)
	return errors.Join(
		cluster.CoverSysctls(),
		shell.Link("/dev/kmsg", "null"),
		shell.WriteFile("/run/boot_id", fmt.Sprintf("%x-%x-%x-%x-%x\n", id[:4], id[4:6], id[6:8], id[8:10], id[10:]), 0o444),
		sandbox.Mount("/run/boot_id", bootIDFile, "", unix.MS_BIND, ""))
}

// Address returns the node's IP address.
func (n *Node) Address() string {
	return fmt.Sprintf("192.168.%d.2", n.number)
}

func (n *Node) podSubnet() string {
	return fmt.Sprintf("10.244.%d.0/24", n.number)
}

// link names the sandbox's end of the node's veth pair.
func (n *Node) link() string {
	return fmt.Sprint("node", n.number)
}

// connect makes the sandbox the node's router.
func (n *Node) connect() error {
	gateway := fmt.Sprintf("192.168.%d.1", n.number)
	err := ip(
		fmt.Sprintf("link add %s up type veth peer name eth0 netns %d", n.link(), n.system.Pid()),
		fmt.Sprintf("address add %s/24 dev %s", gateway, n.link()),
		fmt.Sprintf("route add %s via %s", n.podSubnet(), n.Address()))
	if err != nil {
		return err
	}
	return n.Do(func() error {
		return ip("link set eth0 up", "address add "+n.Address()+"/24 dev eth0", "route add default via "+gateway)
	})
}

func ip(commands ...string) error {
	for _, command := range commands {
		if _, err := shell.Run("ip", strings.Fields(command)...); err != nil {
			return err
		}
	}
	return nil
}

const networkConfig = `{"cniVersion": "1.0.0", "name": "test", "plugins": [
	{"type": "ptp", "ipam": {"type": "host-local", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/run/cni/addresses"}}]}
`
