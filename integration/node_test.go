//go:build integration && node

package integration

import (
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/guest"
	"nvshim/integration/internal/image"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

var (
	guestSystem = flag.String("system", "", "the archive that build-guest.sh made")
	chosenCases = flag.String("cases", "", "a regular expression for the cases to run on each node")
	keepNode    = flag.Bool("keep", false, "leave the node running after the cases, until the test is interrupted")
)

const (
	// nodePatience bounds a wait for the emulated node, which may share the machine with other work.
	nodePatience = 10 * time.Minute
	// shipped is where the package puts the manifests and the chart.
	shipped = "/usr/share/doc/containerd-shim-nvidia/contrib"
)

// emulatedNode is a cluster's only node, which runs in a guest and has eight GPUs. Its pods run
// in the guest too, but kubectl runs in the sandbox.
type emulatedNode struct {
	*testing.T
	*require.Assertions
}

// nodeCase starts and ends on a node that has the product, the plugin's DaemonSet and no
// other pod. So each case can also run alone.
type nodeCase struct {
	name string
	run  func(n emulatedNode)
}

// onEmulatedNode boots a node, sets it up as the manual says, and runs the cases on it.
func onEmulatedNode(t *testing.T, selinux bool, cases []nodeCase) {
	t.Helper()
	onNodeSetUpBy(t, func(n emulatedNode) { n.setUp(selinux) }, cases)
}

func onNodeSetUpBy(t *testing.T, setUp func(n emulatedNode), cases []nodeCase) {
	t.Helper()
	chosen := regexp.MustCompile(*chosenCases)
	cases = slices.DeleteFunc(cases, func(c nodeCase) bool { return !chosen.MatchString(c.name) })
	require.NotEmpty(t, cases, "no case of this node matches CASES")
	config := sandbox.Config{Devices: []string{guest.TunDevice}, Shared: []string{filepath.Dir(*guestSystem)}}
	provideKubernetes(&config)
	require.Empty(t, cluster.Missing(), "put these on PATH, or install micromamba and iproute2")
	inSandbox(t, config, func() {
		n := emulatedNode{T: t, Assertions: require.New(t)}
		if *keepNode {
			defer func() {
				t.Log("The node stays until you interrupt the test.")
				time.Sleep(*testLimit)
			}()
		}
		t.Setenv("KUBECONFIG", cluster.Kubeconfig)
		if !guest.Started() {
			setUp(n)
		}
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				n := emulatedNode{T: t, Assertions: require.New(t)}
				defer n.deleteWorkloads()
				defer n.logStateIfFailed()
				started := time.Now()
				c.run(n)
				n.Log(n.Name(), "passed in", time.Since(started).Round(time.Second))
			})
		}
	})
}

// boot returns when pods can run on a node that has the images among config.Files and nothing of the
// product. The result logs the time that has passed at a step.
func (n emulatedNode) boot(config guest.Config) (progress func(step string)) {
	started := time.Now()
	progress = func(step string) { n.Logf("%s %s after %s", n.Name(), step, time.Since(started).Round(time.Second)) }

	n.NoError(errors.Join(simgpu.HideDriver(), simgpu.Plug(8), cluster.Prepare(), image.Debian(debianRoot)))
	config.System, config.Programs, config.Files = *guestSystem, programs, append(config.Files,
		n.packImage(pauseImage, "/tmp/pause.tar", ocispec.ImageConfig{Cmd: []string{"check", "pause"}}),
		n.packImage(cudaImage, "/tmp/cuda.tar", ocispec.ImageConfig{Env: []string{"NVIDIA_VISIBLE_DEVICES=all"}}))
	n.NoError(guest.Start(config))
	progress("powered on")
	_, err := cluster.StartControlPlane(config.Gates...)
	n.NoError(err)
	n.awaitBoot("")
	progress("booted")
	n.Equal("systemd cgroup2fs", n.sh("echo $(cat /proc/1/comm) $(stat --file-system --format=%T /sys/fs/cgroup)"))
	n.sh("for archive in " + guest.Files + "/*.tar; do ctr --namespace k8s.io images import $archive; done")
	n.NoError(cluster.AwaitNode(nodePatience))
	return progress
}

func (n emulatedNode) setUp(selinux bool) {
	defer n.logStateIfFailed()
	progress := n.boot(guest.Config{SELinux: selinux, Files: []string{
		programs.Product + "/packages", programs.Product + "/packages-next", programs.Product + "/device-plugin.tar",
	}})

	// This pod has the stock runtime, and is running while the product is installed.
	n.apply(strings.Replace(pod{name: "earlier"}.String(), "runtimeClassName: nvidia,", "", 1))
	n.Empty(n.reportOf("earlier"))
	earlier, containerd := n.containerID("earlier"), n.mainPID("containerd")
	progress("ran a pod")

	n.sh("dpkg --install " + guest.Files + "/packages/*.deb")
	n.Contains(n.sh("nvshim install --restart"), "Ran: systemctl restart containerd")
	n.NotEqual(containerd, n.mainPID("containerd"))
	n.Equal("alive", n.exec("earlier", "echo alive"))
	n.Equal(earlier, n.containerID("earlier"))
	n.deleteWorkloads()
	progress("installed")

	n.deployPlugin()
	progress("offered the GPUs")
	if selinux {
		n.Empty(n.denials())
	}
}

func (n emulatedNode) packImage(name, archive string, config ocispec.ImageConfig) string {
	n.Helper()
	packed, err := image.Pack(debianRoot, config)
	n.NoError(err)
	n.NoError(packed.WriteArchive(archive, name))
	return archive
}

// awaitBoot waits until the guest has finished a boot other than the one with the given id.
func (n emulatedNode) awaitBoot(previous string) {
	n.Helper()
	n.eventually("the guest accepts a login", func() error {
		_, err := guest.Run(fmt.Sprintf(`test "$(cat /proc/sys/kernel/random/boot_id)" != %q`, previous))
		return err
	})
	n.Equal("running", n.sh("systemctl is-system-running --wait || systemctl --failed"))
}

// deployPlugin applies the manifests that the package has installed.
func (n emulatedNode) deployPlugin() {
	n.Helper()
	n.apply(n.sh("cat " + shipped + "/kubernetes/runtimeclass.yaml " + shipped + "/kubernetes/device-plugin.yaml"))
	n.awaitPlugin()
}

func (n emulatedNode) awaitPlugin() {
	n.Helper()
	n.await("^1$", "get", "daemonset", "--namespace=kube-system", "nvshim-device-plugin", "--output=jsonpath={.status.numberReady}")
	n.awaitGPUs(8)
}

func (n emulatedNode) awaitGPUs(count int) {
	n.Helper()
	n.await(fmt.Sprintf(`"nvidia.com/gpu":"%d"`, count), "get", "node", cluster.Node, "--output=jsonpath={.status.allocatable}")
}

func (n emulatedNode) logStateIfFailed() {
	if !n.Failed() {
		return
	}
	state, _ := shell.Run("sh", "-c", "tail -n 20 "+guest.Console+"; kubectl get pods -A; kubectl get events -A --field-selector=type=Warning,reason!=MissingClusterDNS | tail -n 20; "+
		"kubectl logs --tail=20 -n kube-system daemonset/nvshim-device-plugin; kubectl logs --tail=20 --prefix -l app.kubernetes.io/part-of=nvshim -n gpus")
	journal, _ := guest.Run("journalctl --lines=30; grep 'denied.*permissive=0' /var/log/audit/audit.log | tail -n 20")
	n.Log(state, journal)
}

// eventually calls check until it returns no error.
func (n emulatedNode) eventually(what string, check func() error) {
	n.Helper()
	for deadline := time.Now().Add(nodePatience); ; time.Sleep(2 * time.Second) {
		err := check()
		if err == nil {
			return
		}
		n.NoError(guest.Crash())
		if time.Now().After(deadline) {
			n.Fatalf("waited in vain until %s: %v", what, err)
		}
	}
}

// sh runs a script on the node as root.
func (n emulatedNode) sh(script string) string {
	n.Helper()
	output, err := guest.Run(script)
	n.NoError(err)
	return output
}

// awaitSuccess runs a script on the node until it succeeds.
func (n emulatedNode) awaitSuccess(script string) {
	n.Helper()
	n.eventually("a script succeeds", func() error {
		_, err := guest.Run(script)
		return err
	})
}

// mainPID returns the process of a unit, which must be active.
func (n emulatedNode) mainPID(unit string) string {
	n.Helper()
	return n.sh("systemctl is-active --quiet " + unit + "; systemctl show --value --property=MainPID " + unit)
}

func (n emulatedNode) kubectl(args ...string) string {
	n.Helper()
	output, err := cluster.Kubectl("", args...)
	n.NoError(err)
	return strings.TrimSpace(output)
}

func (n emulatedNode) apply(manifest string) {
	n.Helper()
	_, err := cluster.Kubectl(manifest, "apply", "--filename=-")
	n.NoError(err)
}

// await waits until kubectl's output matches, and returns it.
func (n emulatedNode) await(pattern string, args ...string) (output string) {
	n.Helper()
	n.eventually("kubectl "+strings.Join(args, " ")+" says "+pattern, func() (err error) {
		output, err = cluster.Kubectl("", args...)
		if err == nil && !regexp.MustCompile(pattern).MatchString(output) {
			return fmt.Errorf("it says %q", output)
		}
		return err
	})
	return output
}

// reportOf returns what a pod printed as it started: the minors of its GPUs, and whether it
// has the driver.
func (n emulatedNode) reportOf(name string) string {
	n.Helper()
	n.await("Running|Succeeded|Failed", "get", "pod", name, "--output=jsonpath={.status.phase}")
	line, _, _ := strings.Cut(n.await("\n", "logs", name), "\n")
	return line
}

// startGPUPod starts a pod that has been allocated one GPU, and returns its report.
func (n emulatedNode) startGPUPod(p pod) string {
	n.Helper()
	p.limits = oneGPU + "," + p.limits
	if p.script == "" {
		p.script = "exec sleep infinity"
	}
	n.apply(p.String())
	granted := n.reportOf(p.name)
	n.Regexp(`^\d driver$`, granted)
	return granted
}

// exec runs a script in a pod.
func (n emulatedNode) exec(name, script string) string {
	n.Helper()
	// kubelet needs a moment to reconnect to a containerd that has restarted.
	n.await("", "exec", name, "--", "true")
	return n.kubectl("exec", name, "--", "sh", "-c", script)
}

// containerID returns containerd's id for a pod's container. A restarted container has a new one.
func (n emulatedNode) containerID(name string) string {
	n.Helper()
	id := n.await("^containerd://", "get", "pod", name, "--output=jsonpath={.status.containerStatuses[0].containerID}")
	return strings.TrimPrefix(id, "containerd://")
}

func (n emulatedNode) deleteWorkloads() {
	n.Helper()
	// With a grace period, a pod stays in the API until kubelet has stopped it.
	n.kubectl("delete", "deployments,pods", "--all", "--grace-period=1", "--cascade=foreground", "--timeout="+nodePatience.String())
}
