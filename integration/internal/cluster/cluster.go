// Package cluster runs a one-node Kubernetes in a sandbox: the real etcd, API
// server, controller manager, scheduler and kubelet. The control plane can also run
// without that kubelet, for nodes that have their own. The API server enforces RBAC.
// kubectl, kubelet and the controllers are administrators, but pods are not.
package cluster

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

const (
	// Node is the node's name.
	Node = "node"
	// LogDir has a log for each program.
	LogDir = dir + "/logs"
	// Kubeconfig is the file with which kubectl and kubelet reach the API server.
	Kubeconfig = dir + "/kubeconfig"

	dir     = "/run/cluster"
	address = "10.96.0.1"
	// startLimit bounds the start of the control plane and of the sandbox's own kubelet.
	startLimit = 2 * time.Minute
)

// Missing returns what the cluster needs and PATH lacks.
func Missing() []string {
	var missing []string
	for _, program := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl", "helm", "ip"} {
		if _, err := exec.LookPath(program); err != nil {
			missing = append(missing, program)
		}
	}
	if CNIDir() == "" {
		missing = append(missing, "the CNI plugins")
	}
	return missing
}

// CNIDir returns the folder of the CNI plugins, or "".
func CNIDir() string {
	folders := []string{"/opt/cni/bin"}
	// Debian and conda-forge both put them in lib/cni, beside bin.
	for _, bin := range filepath.SplitList(os.Getenv("PATH")) {
		folders = append(folders, bin, filepath.Join(bin, "../lib/cni"))
	}
	for _, folder := range folders {
		if _, err := os.Stat(folder + "/host-local"); err == nil {
			return folder
		}
	}
	return ""
}

// Cluster is a running one.
type Cluster struct {
	running map[string]*exec.Cmd
	gates   []Gate
}

// Prepare must precede the start of containerd, and Start.
func Prepare() error {
	if !sandbox.Inside() {
		return errors.New("refusing to run Kubernetes outside the sandbox")
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	encodedKey, err := x509.MarshalECPrivateKey(key)
	errs := []error{
		err,
		os.Setenv("KUBECONFIG", Kubeconfig),
		os.Setenv("HOME", dir),
		os.RemoveAll("/etc/cni"),
		os.MkdirAll(LogDir, 0o755),
		sandbox.Mount("tmpfs", "/var/lib/kubelet", "tmpfs", 0, "mode=755"),
		shell.Link("/dev/kmsg", "null"),
		shell.WriteFile(dir+"/key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: encodedKey})), 0o600),
		shell.WriteFile(dir+"/tokens", "token,admin,admin,system:masters\n", 0o600),
		shell.WriteFile(auditPolicyFile, auditPolicy, 0o600),
		shell.WriteFile(Kubeconfig, clientConfig, 0o600),
		shell.WriteFile(dir+"/kubelet.yaml", kubeletConfig, 0o600),
		shell.WriteFile("/etc/cni/net.d/test.conflist", networkConfig, 0o644),
	}
	_, err = shell.Run("ip", "address", "add", address+"/32", "dev", "lo")
	return errors.Join(append(errs, err, CoverSysctls())...)
}

// CoverSysctls mounts copies over the sysctls that kubelet would set for the whole machine.
func CoverSysctls() error {
	var errs []error
	for _, sysctl := range []string{"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops", "kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes"} {
		errs = append(errs, shell.Copy(dir+"/"+sysctl, "/proc/sys/"+sysctl), sandbox.Mount(dir+"/"+sysctl, "/proc/sys/"+sysctl, "", unix.MS_BIND, ""))
	}
	return errors.Join(errs...)
}

// Start returns when pods can be created. containerd must be running, with CRI.
func Start(gates ...Gate) (*Cluster, error) {
	c, err := StartControlPlane(gates...)
	if err != nil {
		return nil, err
	}
	return c, errors.Join(c.StartKubelet(), AwaitNode(startLimit))
}

// StartControlPlane starts everything except kubelet.
func StartControlPlane(gates ...Gate) (*Cluster, error) {
	c := &Cluster{running: map[string]*exec.Cmd{}, gates: gates}
	client := []string{"--kubeconfig=" + Kubeconfig, "--leader-elect=false", "--secure-port=0", GateFlag(gates)}
	err := errors.Join(
		c.start("etcd", "--data-dir="+dir+"/etcd", "--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379", "--listen-peer-urls=http://127.0.0.1:2380"),
		c.start("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir="+dir, "--token-auth-file="+dir+"/tokens",
			"--bind-address="+address, "--advertise-address="+address, "--secure-port=443", "--service-cluster-ip-range=10.96.0.0/24",
			"--service-account-issuer=https://test", "--service-account-key-file="+dir+"/key.pem", "--service-account-signing-key-file="+dir+"/key.pem",
			"--authorization-mode=RBAC", "--audit-policy-file="+auditPolicyFile, "--audit-log-path="+auditLog,
			"--allow-privileged", "--kubelet-preferred-address-types=InternalIP", GateFlag(gates), apiFlag(gates)),
		await(startLimit, "ok", "get", "--raw=/readyz"))
	if err != nil {
		return nil, err
	}
	return c, errors.Join(
		c.start("kube-controller-manager", append(client, "--service-account-private-key-file="+dir+"/key.pem", "--root-ca-file="+dir+"/apiserver.crt",
			// A new node keeps its taint for up to this period.
			"--node-monitor-period=1s")...),
		c.start("kube-scheduler", client...))
}

// AwaitNode returns when a kubelet has registered as Node and pods can be created.
func AwaitNode(limit time.Duration) error {
	return AwaitNodeNamed(Node, limit)
}

// AwaitNodeNamed is AwaitNode for any node.
func AwaitNodeNamed(name string, limit time.Duration) error {
	return errors.Join(
		await(limit, "True:", "get", "node", name, `--output=jsonpath={.status.conditions[?(@.type=="Ready")].status}:{.spec.taints}`),
		await(limit, "serviceaccount/default\nconfigmap/kube-root-ca.crt\n", "get", "serviceaccount/default", "configmap/kube-root-ca.crt", "--output=name"))
}

// StartKubelet replaces the one that runs, as after a crash.
func (c *Cluster) StartKubelet() error {
	c.kill("kubelet")
	return c.start("kubelet", "--config="+dir+"/kubelet.yaml", "--kubeconfig="+Kubeconfig, "--hostname-override="+Node, "--node-ip="+address, GateFlag(c.gates))
}

// KillKubelet ends kubelet as a power cut would.
func (c *Cluster) KillKubelet() {
	c.kill("kubelet")
}

// WithAPIServerPaused runs work while the API server answers nobody.
func (c *Cluster) WithAPIServerPaused(work func()) error {
	server := c.running["kube-apiserver"].Process
	if err := server.Signal(unix.SIGSTOP); err != nil {
		return err
	}
	work()
	return server.Signal(unix.SIGCONT)
}

func (c *Cluster) start(program string, args ...string) error {
	log, err := os.OpenFile(LogDir+"/"+program, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return err
	}
	c.running[program] = cmd
	return nil
}

func (c *Cluster) kill(program string) {
	if cmd := c.running[program]; cmd != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		delete(c.running, program)
	}
}

// Stop ends the cluster's programs, and leaves containerd and its pods.
func (c *Cluster) Stop() {
	for program := range c.running {
		c.kill(program)
	}
}

// Kubectl returns the command's stdout.
func Kubectl(stdin string, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.Command("kubectl", args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("kubectl %s: %w\n%s", strings.Join(args, " "), err, &stderr)
	}
	return string(output), nil
}

func await(limit time.Duration, expected string, args ...string) error {
	for deadline := time.Now().Add(limit); ; time.Sleep(250 * time.Millisecond) {
		output, err := Kubectl("", args...)
		if output == expected {
			return nil
		}
		if time.Now().After(deadline) {
			return errors.Join(fmt.Errorf("kubectl %s says %q, not %q", strings.Join(args, " "), output, expected), err)
		}
	}
}

const clientConfig = `apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://` + address + `", insecure-skip-tls-verify: true}}]
users: [{name: admin, user: {token: token}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
`

// The thresholds keep the machine's own load from evicting pods. Anyone in the
// sandbox may call this kubelet.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://` + node.Address + `
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
enforceNodeAllocatable: []
evictionHard: {memory.available: 0%}
imageGCHighThresholdPercent: 100
nodeStatusUpdateFrequency: 1s
`

const networkConfig = `{"cniVersion": "1.0.0", "name": "test", "plugins": [
	{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "dataDir": "` + dir + `/addresses"}}]}
`
