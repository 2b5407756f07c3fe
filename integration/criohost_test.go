//go:build integration && engines

package integration

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

var (
	crioFolder     = flag.String("crio", "", "folder with crio and pinns")
	conmonFolder   = flag.String("conmon", "", "folder that has bin/conmon")
	crioCrunFolder = flag.String("crio-crun", "", "folder that has the bin/crun for CRI-O")
)

const (
	crioDropIns = "/etc/crio/crio.conf.d"
	crioLog     = "/tmp/crio.log"
	// crioPrograms is where CRI-O's packages put conmon, runc and crun, which are not on PATH.
	crioPrograms = "/usr/libexec/crio"

	// crioPackaged has the shape of the drop-in that CRI-O's packages install.
	crioPackaged = `[crio.runtime]
default_runtime = "crun"
[crio.runtime.runtimes.crun]
runtime_path = "/usr/libexec/crio/crun"
runtime_root = "/run/crun"
monitor_path = "/usr/libexec/crio/conmon"
[crio.runtime.runtimes.runc]
runtime_path = "/usr/libexec/crio/runc"
runtime_root = "/run/runc"
monitor_path = "/usr/libexec/crio/conmon"
`
	// crioInSandbox suits a sandbox, which has no systemd and no network, and must leave the
	// machine's interrupts alone.
	crioInSandbox = `[crio]
storage_driver = "overlay"
[crio.runtime]
cgroup_manager = "cgroupfs"
irqbalance_config_restore_file = "disable"
disable_hostport_mapping = true
apparmor_profile = "unconfined"
pinns_path = "%s/pinns"
[crio.image]
pause_image = %q
[crio.nri]
enable_nri = false
`
)

// crio is a running CRI-O. Its methods do what kubelet would.
type crio struct {
	h       *host
	cmd     *exec.Cmd
	runtime cri.RuntimeServiceClient
	// image asks for all GPUs, as CUDA's images do.
	image string
}

// onCRIOHost runs test on a GPU host on which CRI-O is laid out as by its packages, with our
// drop-in added.
func onCRIOHost(t *testing.T, test func(h *host, c *crio)) {
	t.Helper()
	config := sandbox.Config{Shared: []string{*crioFolder, *conmonFolder, *crioCrunFolder}}
	onHost(t, hostConfig{sandbox: config}, func(h *host) {
		h.needController("cpu")
		for _, folder := range []string{"/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/usr/sbin"} {
			h.NoError(errors.Join(os.RemoveAll(folder+"/runc"), os.RemoveAll(folder+"/crun")))
		}
		h.NoError(errors.Join(
			os.RemoveAll("/etc/crio"), os.RemoveAll("/etc/containers"), os.RemoveAll(crioPrograms),
			sandbox.Mount("tmpfs", "/var/lib/containers", "tmpfs", 0, "mode=700"),
			shell.Link("/usr/bin/crio", *crioFolder+"/crio"),
			shell.Link("/usr/bin/nvshim-runc", node.Shim),
			shell.Link(crioPrograms+"/conmon", *conmonFolder+"/bin/conmon"),
			shell.Link(crioPrograms+"/runc", wrappedRunc),
			shell.Link(crioPrograms+"/crun", *crioCrunFolder+"/bin/crun"), simgpu.WrapRunc(crioPrograms+"/crun")))

		c := &crio{h: h, image: h.serveCUDAImage()}
		h.write(crioDropIns+"/10-crio.conf", crioPackaged)
		h.write(crioDropIns+"/20-sandbox.conf", fmt.Sprintf(crioInSandbox, *crioFolder, c.image))
		h.must("cp", "../contrib/crio/50-nvshim.conf", crioDropIns)
		h.Cleanup(func() {
			if log, _ := os.ReadFile(crioLog); h.Failed() {
				h.Logf("CRI-O's log ends:\n%s", log[max(0, len(log)-8000):])
			}
		})

		const retry = 20 * time.Millisecond
		quickly := grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: retry, Multiplier: 1, MaxDelay: retry}, MinConnectTimeout: patience}
		conn, err := grpc.NewClient("unix:///var/run/crio/crio.sock", grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithConnectParams(quickly))
		h.NoError(err)
		defer conn.Close()
		c.runtime = cri.NewRuntimeServiceClient(conn)
		c.start()
		defer c.stop()
		_, err = cri.NewImageServiceClient(conn).PullImage(h.ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: c.image}})
		h.NoError(err)
		test(h, c)
	})
}

// serveCUDAImage runs a registry on the sandbox's loopback, and returns the name of its one image.
func (h *host) serveCUDAImage() string {
	h.Helper()
	packed, err := image.Pack(debianRoot, ocispec.ImageConfig{Cmd: []string{"check", "pause"}, Env: []string{"NVIDIA_VISIBLE_DEVICES=all"}})
	h.NoError(err)
	routes := http.NewServeMux()
	routes.Handle("/", image.Registry{"cuda": packed})
	routes.HandleFunc("/v2/{$}", func(http.ResponseWriter, *http.Request) {})
	server := httptest.NewServer(routes)
	h.Cleanup(server.Close)

	address := server.Listener.Addr().String()
	h.write("/etc/containers/registries.conf", fmt.Sprintf("[[registry]]\nlocation = %q\ninsecure = true\n", address))
	h.write("/etc/containers/policy.json", `{"default": [{"type": "insecureAcceptAnything"}]}`)
	return address + "/cuda:1"
}

// start returns when CRI-O serves.
func (c *crio) start() {
	h := c.h
	h.Helper()
	log, err := os.OpenFile(crioLog, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	h.NoError(err)
	defer log.Close()
	c.cmd = exec.Command("crio")
	c.cmd.Stdout, c.cmd.Stderr = log, log
	h.NoError(c.cmd.Start())
	h.eventually("CRI-O serves", func() bool {
		_, err := c.runtime.Version(h.ctx, &cri.VersionRequest{})
		return err == nil
	})
}

func (c *crio) stop() {
	c.h.NoError(errors.Join(c.cmd.Process.Signal(syscall.SIGTERM), c.cmd.Wait()))
}

// crioPod describes a pod of one container, which is named main.
type crioPod struct {
	// handler is empty for CRI-O's default, and namespace for the namespace named default. The
	// name is also the pod's UID.
	handler, namespace, name string
	annotations              map[string]string
	// visibleDevices, if it is set, replaces the image's NVIDIA_VISIBLE_DEVICES.
	visibleDevices string
	nodes          []string
	cdiDevice      string
}

// crioContainer is the running container of a crioPod.
type crioContainer struct {
	*crio
	id, logFile string
}

// run starts a pod, which is removed when the current test case ends.
func (c *crio) run(pod crioPod) crioContainer {
	c.h.Helper()
	container, err := c.tryRun(pod)
	c.h.NoError(err)
	return container
}

func (c *crio) tryRun(pod crioPod) (crioContainer, error) {
	h := c.h
	h.Helper()
	pod.namespace = cmp.Or(pod.namespace, "default")
	labels := map[string]string{"io.kubernetes.pod.namespace": pod.namespace, "io.kubernetes.pod.name": pod.name, "io.kubernetes.pod.uid": pod.name}
	onHostNetwork := &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
	sandboxConfig := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: pod.name, Namespace: pod.namespace, Uid: pod.name},
		Labels:   labels, Annotations: pod.annotations, LogDirectory: h.TempDir(),
		Linux: &cri.LinuxPodSandboxConfig{
			CgroupParent:    "/kubepods/pod" + pod.name,
			SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: onHostNetwork},
		},
	}
	started, err := c.runtime.RunPodSandbox(h.ctx, &cri.RunPodSandboxRequest{Config: sandboxConfig, RuntimeHandler: pod.handler})
	h.NoError(err)
	h.Cleanup(func() {
		_, stopErr := c.runtime.StopPodSandbox(h.ctx, &cri.StopPodSandboxRequest{PodSandboxId: started.GetPodSandboxId()})
		_, err := c.runtime.RemovePodSandbox(h.ctx, &cri.RemovePodSandboxRequest{PodSandboxId: started.GetPodSandboxId()})
		h.NoError(errors.Join(stopErr, err))
	})

	labels["io.kubernetes.container.name"] = "main"
	config := &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "main"}, Image: &cri.ImageSpec{Image: c.image}, Labels: labels, LogPath: "log",
		// This first process ends at once when it is stopped.
		Command: []string{"sh", "-c", "trap exit TERM; sleep 600 & wait"},
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{
			NamespaceOptions: onHostNetwork, Capabilities: &cri.Capability{AddCapabilities: []string{"MKNOD"}},
		}},
	}
	if pod.visibleDevices != "" {
		config.Envs = []*cri.KeyValue{{Key: "NVIDIA_VISIBLE_DEVICES", Value: []byte(pod.visibleDevices)}}
	}
	for _, path := range pod.nodes {
		config.Devices = append(config.Devices, &cri.Device{ContainerPath: path, HostPath: path, Permissions: "rw"})
	}
	if pod.cdiDevice != "" {
		config.CDIDevices = []*cri.CDIDevice{{Name: pod.cdiDevice}}
	}
	created, err := c.runtime.CreateContainer(h.ctx, &cri.CreateContainerRequest{PodSandboxId: started.GetPodSandboxId(), SandboxConfig: sandboxConfig, Config: config})
	if err != nil {
		return crioContainer{}, err
	}
	_, err = c.runtime.StartContainer(h.ctx, &cri.StartContainerRequest{ContainerId: created.GetContainerId()})
	return crioContainer{crio: c, id: created.GetContainerId(), logFile: sandboxConfig.GetLogDirectory() + "/log"}, err
}

// exec runs a script in the container, and returns its output.
func (c crioContainer) exec(script string) string {
	c.h.Helper()
	result, err := c.runtime.ExecSync(c.h.ctx, &cri.ExecSyncRequest{ContainerId: c.id, Cmd: []string{"sh", "-c", script}})
	c.h.NoError(err)
	return string(result.GetStdout()) + string(result.GetStderr())
}
