//go:build integration && kubernetes

package integration

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/fleet"
	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// fleetBed is a cluster that starts with no node. Each node that a test adds has pauseImage and
// cudaImage, and nothing of the product.
type fleetBed struct {
	*testing.T
	*require.Assertions
	kubeClient
	fleet *fleet.Fleet
}

func onFleet(t *testing.T, test func(f fleetBed), gates ...cluster.Gate) {
	t.Helper()
	var config sandbox.Config
	needKubernetes(t, &config)
	if missing := fleet.Missing(); len(missing) > 0 {
		t.Skipf("the fleet tests need %s: install systemd, dbus and util-linux", strings.Join(missing, ", "))
	}
	fleet.Configure(&config)
	inSandbox(t, config, func() {
		f := fleetBed{T: t, Assertions: require.New(t), kubeClient: kubeClient{t}}
		f.NoError(image.Debian(debianRoot))
		var err error
		f.fleet, err = fleet.Start(programs, gates,
			f.packImage(pauseImage, debianRoot, ocispec.ImageConfig{Cmd: []string{"check", "pause"}}),
			f.packImage(cudaImage, debianRoot, ocispec.ImageConfig{Env: []string{"NVIDIA_VISIBLE_DEVICES=all"}}))
		f.NoError(err)
		t.Cleanup(f.logStateIfFailed)
		t.Cleanup(f.checkLogs)
		test(f)
	})
}

// packImage turns a root filesystem into an image, and returns the path of its archive.
func (f fleetBed) packImage(name, root string, config ocispec.ImageConfig) string {
	f.Helper()
	packed, err := image.Pack(root, config)
	f.NoError(err)
	archive := f.TempDir() + "/image.tar"
	f.NoError(packed.WriteArchive(archive, name))
	return archive
}

// importImages gives the images of an archive to every node, including those added later.
func (f fleetBed) importImages(archive string) {
	f.Helper()
	f.NoError(f.fleet.Import(archive))
}

// addNode returns when pods can run on the new node.
func (f fleetBed) addNode(name string, kind fleet.Kind) *fleet.Node {
	f.Helper()
	return f.addNodes(map[string]fleet.Kind{name: kind})[name]
}

// addNodes is addNode for several nodes, which boot at the same time.
func (f fleetBed) addNodes(kinds map[string]fleet.Kind) map[string]*fleet.Node {
	f.Helper()
	var (
		booting sync.WaitGroup
		mu      sync.Mutex
		errs    []error
	)
	nodes := map[string]*fleet.Node{}
	for name, kind := range kinds {
		booting.Go(func() {
			added, err := f.fleet.Add(name, kind)
			mu.Lock()
			defer mu.Unlock()
			nodes[name], errs = added, append(errs, err)
		})
	}
	booting.Wait()
	f.NoError(errors.Join(errs...))
	return nodes
}

// helm returns Helm's stdout and stderr together.
func (f fleetBed) helm(args ...string) (string, error) {
	return shell.Run("helm", args...)
}

// must runs a command on a node and returns its output.
func (f fleetBed) must(on *fleet.Node, name string, args ...string) string {
	f.Helper()
	output, err := on.Run(name, args...)
	f.NoError(err)
	return output
}

// requestsOf returns what a service account outside kube-system has asked of the API server.
func (f fleetBed) requestsOf(namespace, account string) []cluster.Request {
	f.Helper()
	requests, err := cluster.Requests()
	f.NoError(err)
	return slices.DeleteFunc(requests, func(r cluster.Request) bool { return r.User != "system:serviceaccount:"+namespace+":"+account })
}

func (f fleetBed) eventually(what string, condition func() bool) {
	f.Helper()
	for deadline := time.Now().Add(3 * patience); !condition(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			f.Fatalf("waited in vain until %s", what)
		}
	}
}

// checkLogs fails on a crash in a shim, which containerd only logs.
func (f fleetBed) checkLogs() {
	for _, n := range f.fleet.Nodes() {
		log, err := n.Log("containerd")
		crash := regexp.MustCompile(`(?s)(DATA RACE|panic:|fatal error:).{0,1000}`).FindString(log)
		if err != nil || crash != "" {
			f.T.Errorf("containerd's log on %s is unreadable (%v) or shows a crash: %s", n.Name, err, crash)
		}
	}
}

func (f fleetBed) logStateIfFailed() {
	if !f.Failed() {
		return
	}
	state, _ := shell.Run("sh", "-c", `kubectl get pods --all-namespaces --output=wide
		kubectl get events --all-namespaces --sort-by=.metadata.resourceVersion
		kubectl get nodes --output=jsonpath='{range .items[*]}{.metadata.name} {.metadata.labels}{"\n"}{range .status.conditions[*]}  {.type}={.status} {.reason}: {.message}{"\n"}{end}{end}'
		kubectl get pods --all-namespaces --field-selector=metadata.namespace!=default --no-headers | while read -r namespace pod _; do
			kubectl logs --namespace="$namespace" "$pod" --all-containers --prefix --tail=20 --previous 2>/dev/null
			kubectl logs --namespace="$namespace" "$pod" --all-containers --prefix --tail=60 --ignore-errors
		done
		head --lines=60 `+cluster.LogDir+`/kube-scheduler | tail --lines=+8`)
	f.Log(state)
	for _, n := range f.fleet.Nodes() {
		for _, unit := range []string{"containerd", "kubelet"} {
			log, _ := n.Log(unit)
			f.Logf("%s's log on %s ends:\n%s", unit, n.Name, log[max(0, len(log)-4000):])
		}
	}
}

// toolsImage is debianImage with the programs that the test of the bed itself needs in its pods.
const toolsImage = "localhost/tools:1"

// toolsPod has the service account of the same name as the pod's node.
func toolsPod(nodeName, spec, container string) string {
	return fmt.Sprintf(`---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: %[1]s}}
---
{apiVersion: v1, kind: Pod, metadata: {name: %[1]s}, spec: {%[2]s nodeSelector: {kubernetes.io/hostname: %[1]s}, serviceAccountName: %[1]s,
  containers: [{%[3]s name: main, image: %[4]q, command: [sh, -c, "echo started; exec sleep 1000"]}]}}
`, nodeName, spec, container, toolsImage)
}

// ownNodeRights lets the pod named gpu change its own Node, and no other.
const ownNodeRights = `---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: nodes}, rules: [{apiGroups: [""], resources: [nodes], verbs: [get, patch]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: nodes},
  roleRef: {kind: ClusterRole, name: nodes}, subjects: [{kind: ServiceAccount, namespace: default, name: gpu}]}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: own-node}, spec: {
  matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}]},
  matchConditions: [{name: pods, expression: "request.userInfo.username.startsWith('system:serviceaccount:')"}],
  validations: [{expression: "request.userInfo.extra['authentication.kubernetes.io/node-name'] == [object.metadata.name]", message: not its own node}]}}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: own-node}, spec: {policyName: own-node, validationActions: [Deny]}}
`

func TestFleetBed(t *testing.T) {
	onFleet(t, func(f fleetBed) {
		f.NoError(errors.Join(image.AddProgram(debianRoot, "kubectl"), image.AddProgram(debianRoot, "nsenter")))
		f.importImages(f.packImage(toolsImage, debianRoot, ocispec.ImageConfig{}))
		nodes := f.addNodes(map[string]fleet.Kind{"gpu": fleet.WithGPUs, "late": fleet.WithoutDriver})
		gpu, late := nodes["gpu"], nodes["late"]
		f.apply(ownNodeRights + toolsPod("gpu", "", "") + toolsPod("late", "hostPID: true,", "securityContext: {privileged: true},"))
		f.Equal([]string{"started", "started"}, []string{f.reportOf("gpu"), f.reportOf("late")})
		f.Len(gpu.Pids("sleep 1000"), 1)
		f.NoFileExists(gpu.Path(node.Shim))

		// The pods use the mounted token and certificate, and have only the rights of their accounts.
		kubectlIn := func(pod string, args ...string) error {
			_, err := cluster.Kubectl("", append([]string{"exec", pod, "--", "kubectl"}, args...)...)
			return err
		}
		f.ErrorContains(kubectlIn("late", "get", "--raw=/api/v1/nodes/gpu"), "Forbidden")
		refused := f.requestsOf("default", "late")
		f.Len(refused, 1)
		f.WithinDuration(time.Now(), refused[0].Time, patience)
		f.Equal(cluster.Request{User: "system:serviceaccount:default:late", Verb: "get", Resource: "nodes", Name: "gpu", Code: http.StatusForbidden, Time: refused[0].Time}, refused[0])
		f.eventually("the admission policy applies", func() bool {
			return strings.Contains(fmt.Sprint(kubectlIn("gpu", "label", "--overwrite", "node/late", fmt.Sprint("at=", time.Now().UnixNano()))), "not its own node")
		})
		f.NoError(kubectlIn("gpu", "label", "node/gpu", "own=true"))

		// A privileged pod restarts its node's containerd, and lives on.
		daemon, survivor := late.Pids("/usr/local/bin/containerd "), late.Pids("sleep 1000")
		f.Len(daemon, 1)
		// The exec ends with the containerd that serves it.
		_, _ = cluster.Kubectl("", "exec", "late", "--", "nsenter", "--mount", "--target=1", "systemd-run", "--service-type=oneshot", "systemctl", "restart", "containerd")
		f.eventually("containerd has restarted", func() bool {
			current := late.Pids("/usr/local/bin/containerd ")
			return len(current) == 1 && current[0] != daemon[0]
		})
		f.await("^late\n$", "exec", "late", "--", "cat", "/proc/1/root/etc/hostname")
		f.Equal(survivor, late.Pids("sleep 1000"))

		// Each node has its own hardware.
		f.Equal("0x10de\n0x030200\n", f.must(late, "sh", "-c", "cd /sys/bus/pci/devices/0000:1a:00.0 && cat vendor class"))
		f.NoDirExists(late.Path("/proc/driver/nvidia"))
		f.NoError(late.LoadDriver())
		f.DirExists(late.Path("/proc/driver/nvidia"))
		f.NoError(late.Do(func() error { return simgpu.Plug(2) }))
		f.Equal([]int{4, 2}, []int{
			strings.Count(f.must(gpu, "ls", "/proc/driver/nvidia/gpus"), "\n"),
			strings.Count(f.must(late, "ls", "/proc/driver/nvidia/gpus"), "\n"),
		})

		// A reboot keeps the disk, empties /run and applies tmpfiles.d.
		f.NoError(os.WriteFile(gpu.Path("/etc/tmpfiles.d/test.conf"), []byte("d /run/made\n"), 0o644))
		f.NoError(os.Mkdir(gpu.Path("/run/lost"), 0o755))
		f.NoError(gpu.Reboot())
		f.DirExists(gpu.Path("/run/made"))
		f.NoDirExists(gpu.Path("/run/lost"))
		f.DirExists(gpu.Path("/proc/driver/nvidia"))
		f.await("^1true$", "get", "pod", "gpu", "--output=jsonpath={.status.containerStatuses[0].restartCount}{.status.containerStatuses[0].ready}")

		// The test reaches a server in a pod.
		f.kubectl("exec", "gpu", "--", "sh", "-c", "kubectl proxy --address=0.0.0.0 --accept-hosts=. >/dev/null 2>&1 &")
		address := f.kubectl("get", "pod", "gpu", "--output=jsonpath={.status.podIP}")
		f.eventually("the pod answers", func() bool {
			status, _ := httpGet("http://" + address + ":8001/version")
			return status == http.StatusOK
		})
	})
}
