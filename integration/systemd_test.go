//go:build integration && systemd

package integration

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
)

// systemd would set the machine's sysctls, clock and modules if it could.
const becomeSystemd = `set -e
mkdir /run/simulated; mount --bind /proc/driver /run/simulated
mount -t proc proc /proc
mount --move /run/simulated /proc/driver
mount --bind /proc/driver/simgpu/devices /proc/devices
mount --bind -o ro /proc/sys /proc/sys
mount -o remount,bind,ro /sys
umount /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup
export container=test
exec setpriv --bounding-set -sys_module,-sys_time,-sys_boot,-sys_rawio /lib/systemd/systemd --unit=test.service --log-target=null`

// underSystemd replaces containerd by one that a real systemd runs, in namespaces
// of its own. It returns a way to call systemctl, and one to end it all.
func (h *host) underSystemd() (systemctl func(verb string), shutDown func()) {
	h.Helper()
	h.daemon.Kill()
	const early = "[Unit]\nDefaultDependencies=no\n"
	h.NoError(os.RemoveAll("/etc/systemd/system"))
	h.write("/etc/systemd/system/dbus.socket.d/test.conf", early)
	h.write("/etc/systemd/system/dbus.service.d/test.conf", early+"[Service]\nOOMScoreAdjust=0\n")
	h.write("/etc/systemd/system/test.service", early+"Requires=dbus.service\nAfter=dbus.service\n"+
		"[Service]\nExecStart=/usr/local/bin/containerd\nDelegate=yes\nStandardOutput=append:"+node.LogFile+"\n")
	h.NoError(os.Mkdir("/sys/fs/cgroup/booted", 0o755))

	boot := exec.Command("sh", "-c", `echo $$ >/sys/fs/cgroup/booted/cgroup.procs && exec unshare --mount --pid --cgroup --kill-child sh -c "$0"`, becomeSystemd)
	boot.Stdout, boot.Stderr = os.Stdout, os.Stderr
	h.NoError(boot.Start())
	h.eventually("systemd has started containerd", func() bool {
		serving, _ := h.client.IsServing(h.ctx)
		return serving
	})
	init := strings.TrimSpace(h.read("/sys/fs/cgroup/booted/init.scope/cgroup.procs"))
	return func(verb string) {
			h.must("nsenter", "--all", "--target", init[strings.LastIndex(init, "\n")+1:], "systemctl", verb)
		},
		func() {
			h.removeContainers()
			h.NoError(boot.Process.Kill())
			_ = boot.Wait()
		}
}

func TestGPUAccessSurvivesASystemdReload(t *testing.T) {
	onHost(t, hostConfig{sandbox: sandbox.Config{CgroupV2: true}}, func(h *host) {
		systemctl, shutDown := h.underSystemd()
		inScope := func(id string, spec ...oci.SpecOpts) containerd.Task {
			return h.start(task{id: id, spec: append(spec, oci.WithCgroup("system.slice:test:"+id))})
		}
		ours := inScope("ours", withGPUs("0")...)
		// A node in the spec that has no /dev/char link shows the fault that ours must not have.
		control := inScope("control", withSpec(func(spec *specs.Spec) {
			spec.Linux.Devices = []specs.LinuxDevice{{Path: "/dev/unlinked", Type: "c", Major: 195, Minor: 9}}
			spec.Linux.Resources.Devices = append(spec.Linux.Resources.Devices, specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(195)), Minor: new(int64(9)), Access: "rwm"})
		}))
		h.Equal("/dev/unlinked: allowed\n", h.exec(control, "check open /dev/unlinked"))

		systemctl("daemon-reload")
		h.eventually("the control has lost its device", func() bool { return strings.Contains(h.exec(control, "check open /dev/unlinked"), "denied") })
		systemctl("daemon-reload")
		h.Equal("/dev/nvidia2: allowed\n/dev/nvidiactl: allowed\n/dev/nvidia-uvm: allowed\n", h.exec(ours, "check open /dev/nvidia2 /dev/nvidiactl /dev/nvidia-uvm"))

		shutDown()
		h.startContainerd(node.WithoutCRI)
	})
}
