package guest

import (
	"embed"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// configFiles are the guest's units and configuration, at their paths in the guest.
//
//go:embed root
var configFiles embed.FS

// root is the guest's root filesystem, until it has been packed into the disk.
const root = dir + "/root"

// makeDisk builds the disk of a node on which the product has never been installed.
func makeDisk(config Config) error {
	defer os.RemoveAll(root)
	if _, err := shell.Run("tar", "--extract", "--numeric-owner", "--file="+config.System, "--directory="+root); err != nil {
		return err
	}
	gates := shell.WriteFile(root+cluster.KubeletEnvironmentFile, cluster.KubeletEnvironment(config.Gates), 0o644)
	if err := errors.Join(gates, addConfigFiles(), addPrograms(config.Programs), addDriver(), addLogin()); err != nil {
		return err
	}
	const policy = "/etc/selinux/default"
	return runAll([][]string{
		append([]string{"cp", "--recursive", "--target-directory=" + root + Files}, config.Files...),
		{"cp", cluster.Kubeconfig, root + "/etc/kubernetes/kubeconfig"},
		{"cp", "--dereference", root + "/vmlinuz", root + "/initrd.img", dir},
		{"chroot", root, "ldconfig"},
		{"chroot", root, "systemctl", "enable", "systemd-networkd", "simulated-driver", "containerd", "kubelet"},
		// Labelling the files here takes seconds, and in the guest it would take minutes.
		{"chroot", root, "sh", "-c", "setfiles -m -F -c " + policy + "/policy/policy.* " + policy + "/contexts/files/file_contexts /"},
		{"mke2fs", "-q", "-t", "ext4", "-d", root, disk, "4G"},
	})
}

func addConfigFiles() error {
	return fs.WalkDir(configFiles, "root", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := configFiles.ReadFile(name)
		return errors.Join(err, shell.WriteFile(filepath.Join(dir, name), string(content), 0o644))
	})
}

// addPrograms installs containerd, runc and kubelet where distributions do, because the
// SELinux policy labels them by those paths.
func addPrograms(programs node.Programs) error {
	const runc = "/usr/bin/runc"
	errs := []error{
		// The wrapper is compiled for its path, so it is first installed in the sandbox.
		shell.Copy(runc, programs.Runc+"/runc"),
		simgpu.WrapRunc(runc),
		runAll([][]string{{"sh", "-c", `cp "$(command -v kubelet)" ` + runc + "* " + root + "/usr/bin"}}),
	}
	for _, name := range []string{"containerd", "containerd-shim-runc-v2", "ctr"} {
		errs = append(errs, shell.Copy(root+"/usr/bin/"+name, filepath.Join(programs.Containerd, name)))
	}
	for _, name := range []string{"loopback", "ptp", "host-local"} {
		errs = append(errs, shell.Copy(root+"/opt/cni/bin/"+name, filepath.Join(cluster.CNIDir(), name)))
	}
	return errors.Join(errs...)
}

// addDriver installs the simulated driver's files. It also stores what the simulated module
// publishes in the sandbox, which simulated-driver.service publishes at each boot of the guest.
func addDriver() error {
	layout := simgpu.Installer()
	layout.Root, layout.Libraries32 = root, ""
	const published = root + "/usr/local/share/simulated-driver"
	return errors.Join(
		layout.Install(simgpu.Version),
		simgpu.LoadModule(simgpu.Version),
		shell.Copy(root+"/usr/bin/nvidia-modprobe", "/usr/bin/nvidia-modprobe"),
		runAll([][]string{
			{"mkdir", "--parents", published + "/proc", published + "/sys"},
			{"cp", "--archive", "/proc/driver", published + "/proc"},
			{"cp", "--archive", "/sys/module", "/sys/bus", published + "/sys"},
		}))
}

// addLogin makes a key with which the sandbox logs in as root.
func addLogin() error {
	hostKey, err := os.ReadFile(root + "/etc/ssh/ssh_host_ed25519_key.pub")
	return errors.Join(err,
		shell.WriteFile(dir+"/known_hosts", address+" "+string(hostKey), 0o644),
		shell.WriteFile(SSHConfig, sshConfig, 0o644),
		runAll([][]string{
			{"ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", dir + "/key"},
			{"install", "-D", "--mode=600", dir + "/key.pub", root + "/root/.ssh/authorized_keys"},
		}))
}

// runAll runs commands in the sandbox until one fails.
func runAll(commands [][]string) error {
	for _, command := range commands {
		if _, err := shell.Run(command[0], command[1:]...); err != nil {
			return err
		}
	}
	return nil
}
