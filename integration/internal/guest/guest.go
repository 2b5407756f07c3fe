// Package guest runs a Kubernetes node in an emulated x86-64 machine. The node is a Debian
// system with systemd as PID 1, only cgroup v2, containerd and kubelet as units, and the
// simulated driver.
//
// QEMU runs in a sandbox, whose private network is all that the guest can reach. The sandbox
// holds the guest's disk in memory, so the guest ends with it.
package guest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
)

const (
	// Files is the guest's folder that holds Config.Files.
	Files = "/root"
	// Console is the sandbox's file that receives the guest's serial console.
	Console = dir + "/console"
	// SSHConfig is the sandbox's file with which `ssh -F` reaches the guest, as the host "node".
	SSHConfig = dir + "/ssh_config"
	// TunDevice must be among the sandbox's devices.
	TunDevice = "/dev/net/tun"

	dir  = "/tmp/guest"
	disk = dir + "/disk"
	// These addresses are also in root/etc/systemd/network.
	gateway, address = "192.168.77.1", "192.168.77.2"
	// podSubnet is also in root/etc/cni. The API server needs a route to it in order to answer pods.
	podSubnet = "10.244.0.0/24"
)

// The commands share one connection, because a login takes the guest seconds.
const sshConfig = `Host node
HostName ` + address + `
User root
IdentityFile ` + dir + `/key
UserKnownHostsFile ` + dir + `/known_hosts
BatchMode yes
ConnectTimeout 60
ControlMaster auto
ControlPath ` + dir + `/connection
ControlPersist yes
ServerAliveInterval 10
ServerAliveCountMax 30
`

// Config describes a guest.
type Config struct {
	// System is the archive that build-guest.sh made.
	System string
	// Programs has containerd and runc. kubelet and the CNI plugins are found through PATH.
	Programs node.Programs
	// Files are files and folders of the sandbox to put on the guest's disk.
	Files []string
	// SELinux boots the guest with SELinux enforcing.
	SELinux bool
	// Gates are for the guest's kubelet. The control plane needs the same ones.
	Gates []cluster.Gate
}

// Start powers on a new guest, and does not wait for it to boot. simgpu.HideDriver and
// cluster.Prepare must have been called.
func Start(config Config) error {
	if !sandbox.Inside() {
		return errors.New("refusing to start a guest outside the sandbox")
	}
	err := runAll([][]string{
		{"mkdir", "--parents", root},
		{"ip", "tuntap", "add", "guest", "mode", "tap"},
		{"ip", "address", "add", gateway + "/24", "dev", "guest"},
		{"ip", "link", "set", "guest", "up"},
		{"ip", "route", "add", podSubnet, "via", address},
	})
	if err != nil {
		return err
	}
	if err := makeDisk(config); err != nil {
		return err
	}

	// no_timer_check and the absent watchdogs let the guest run while the machine is busy.
	kernelArgs := "root=/dev/vda console=ttyS0 quiet net.ifnames=0 mitigations=off no_timer_check nosoftlockup systemd.service_watchdogs=no" +
		" systemd.ssh_auto=no"
	// QEMU translates code anew for each address that it runs at, and loses its address caches at each
	// switch between processes. Fixed addresses and coarse timers make both rarer.
	kernelArgs += " norandmaps highres=off preempt=none init_on_alloc=0"
	if config.SELinux {
		// Debian's policy makes this unit fail, and the guest does not need it.
		kernelArgs += " security=selinux enforcing=1 systemd.mask=systemd-network-generator.service"
	}
	// Nehalem has no AVX, which QEMU emulates slowly. With a second processor, QEMU 7.2 sometimes
	// crashes while the kernel sets up the PCI devices.
	qemu := exec.Command("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "1", "-m", "3G", "-nodefaults", "-display", "none",
		"-kernel", dir+"/vmlinuz", "-initrd", dir+"/initrd.img", "-append", kernelArgs,
		"-drive", "if=virtio,format=raw,cache=unsafe,file="+disk, "-device", "virtio-rng-pci",
		"-nic", "tap,model=virtio-net-pci,ifname=guest,script=no,downscript=no", "-serial", "file:"+Console)
	qemu.Stderr = os.Stderr
	if err := qemu.Start(); err != nil {
		return err
	}
	go func() {
		_ = qemu.Wait()
		ended.Store(qemu.ProcessState)
	}()
	return nil
}

// ended is set when QEMU has exited.
var ended atomic.Pointer[os.ProcessState]

// Crash returns an error if the guest that this process started is no longer running.
func Crash() error {
	if state := ended.Load(); state != nil {
		return fmt.Errorf("QEMU has ended: %s", state)
	}
	return nil
}

// Started reports whether this sandbox has a guest already.
func Started() bool {
	_, err := os.Stat(Console)
	return err == nil
}

// Run runs a shell script in the guest as root, and returns its output. The script ends at the
// first command that fails.
func Run(script string) (string, error) {
	output, err := exec.Command("ssh", "-F", SSHConfig, "node", "set -e; "+script).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("in the guest, %s: %w\n%s", script, err, output)
	}
	return strings.TrimSpace(string(output)), err
}
