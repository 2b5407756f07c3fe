//go:build integration && conformance

package integration

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const ()

// verdicts map a suite's tests to PASS, FAIL or SKIP.
type verdicts map[string]string

func (v verdicts) with(verdict string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(v)), func(name string) bool { return v[name] != verdict })
}

// judge finds a program that the Makefile built beside runc.
func judge(name string) string {
	return filepath.Join(programs.Runc, name)
}

// sideBySide runs a suite on the stock shim and on ours, and demands that we pass
// all that the stock shim does. In our run, the stock shim's name leads to ours as
// well, so a test that hard-codes it cannot pass on the stock shim's merit.
func (h *host) sideBySide(atLeast int, suite func(runtime string) (verdicts, string)) {
	h.Helper()
	h.serveStandIns()
	run := func(runtime, shim string) (verdicts, string) {
		h.NoError(shell.Link(node.StockShim, shim))
		results, output := suite(runtime)
		h.Logf("%s: %d pass, %d fail, %d are skipped; failing: %q",
			runtime, len(results.with("PASS")), len(results.with("FAIL")), len(results.with("SKIP")), results.with("FAIL"))
		return results, output
	}
	stock, stockOutput := run(node.StockRuntime, filepath.Join(programs.Containerd, filepath.Base(node.StockShim)))
	h.GreaterOrEqual(len(stock.with("PASS")), atLeast, "too few pass on the stock shim for a comparison:\n%s", stockOutput)
	ours, output := run(node.Runtime, node.Shim)
	regressions := slices.DeleteFunc(stock.with("PASS"), func(name string) bool { return ours[name] == "PASS" })
	h.Empty(regressions, output)
}

const bridgeNetwork = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
	{"type": "bridge", "bridge": "pods0", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}},
	{"type": "portmap", "capabilities": {"portMappings": true}}
]}`

const defaultHandler = `
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "judged"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.judged]
runtime_type = %q
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = %q
`

func TestConformanceWithCritest(t *testing.T) {
	onPlainHost(t, func(h *host) {
		plugins := slices.DeleteFunc([]string{"/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"}, func(dir string) bool {
			_, err := os.Stat(dir + "/bridge")
			return err != nil
		})
		h.NotEmpty(plugins, "conformance needs the packages that docs/compatibility.md lists")
		h.NoError(os.RemoveAll("/etc/cni"))
		h.write("/etc/cni/net.d/pods.conflist", bridgeNetwork)

		h.sideBySide(90, func(runtime string) (verdicts, string) {
			h.restartWithCRI(criBase + fmt.Sprintf(defaultHandler, runtime, plugins[0]))
			report := h.TempDir() + "/report.json"
			// The specs left out need public images or a security module, and not a shim.
			_, _ = shell.Run(judge("critest"), "-runtime-endpoint=unix://"+node.Address, "-image-endpoint=unix://"+node.Address,
				"-registry-prefix="+registry, "-ginkgo.json-report="+report,
				"-ginkgo.skip=Image Manager|Image Consistency|Image Identifier|Image Volume|AppArmor|SELinux|NRI")
			return h.readGinkgoReport(report)
		})
	})
}

func (h *host) readGinkgoReport(path string) (verdicts, string) {
	h.Helper()
	var suites []struct {
		SpecReports []struct {
			ContainerHierarchyTexts           []string
			LeafNodeType, LeafNodeText, State string
			Failure                           struct{ Message string }
		}
	}
	h.NoError(json.Unmarshal([]byte(h.read(path)), &suites))
	results := verdicts{}
	var failures strings.Builder
	for _, spec := range suites[0].SpecReports {
		name := strings.Join(append(spec.ContainerHierarchyTexts, spec.LeafNodeText), " ")
		switch {
		case spec.LeafNodeType != "It":
		case spec.State == "passed":
			results[name] = "PASS"
		case spec.State == "skipped":
			results[name] = "SKIP"
		default:
			results[name] = "FAIL"
			fmt.Fprintf(&failures, "%s\n%s\n\n", name, spec.Failure.Message)
		}
	}
	return results, failures.String()
}

func TestConformanceWithContainerdsClientTests(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.NoError(shell.Link("/usr/local/bin/runc-fp", judge("runc-fp")))
		const taskAndContainerTests = "Container|Task|Shim|Daemon|Process|Issue|UserNamespaces|UIDNoGID|BindLowPort|IDMapped|RestartMonitor"
		h.sideBySide(70, func(runtime string) (verdicts, string) {
			// The suite runs a containerd of its own, whose snapshots cannot lie on an overlay.
			h.NoError(sandbox.Mount("tmpfs", "/var/lib", "tmpfs", 0, ""))
			defer unix.Unmount("/var/lib", unix.MNT_DETACH)
			output, _ := shell.Run("env", "TEST_RUNTIME="+runtime, judge("client.test"),
				"-test.root", "-no-criu", "-test.v", "-test.parallel=1", "-test.timeout=14m", "-test.run="+taskAndContainerTests)
			results := verdicts{}
			for _, match := range regexp.MustCompile(`(?m)^ *--- (PASS|FAIL|SKIP): (\S+)`).FindAllStringSubmatch(output, -1) {
				results[match[2]] = match[1]
			}
			// The daemon's debug log follows.
			return results, regexp.MustCompile(`(?m)^(time=|=== |\s+log_hook).*\n`).ReplaceAllString(output, "")
		})
	})
}

func TestConformanceBesideTheStockShim(t *testing.T) {
	onGPUHost(t, func(h *host) {
		h.NoError(shell.Copy(node.StockShim, filepath.Join(programs.Containerd, filepath.Base(node.StockShim))))
		pause := h.start(task{id: "pause", runtime: node.StockRuntime, spec: []oci.SpecOpts{inPod()}})
		member := h.start(task{id: "member", spec: append(withGPUs("0"), inPod())})
		h.NotEqual(shimOf(pause), shimOf(member))
		h.Contains(h.exec(member, "nvidia-smi"), simgpu.GPUs()[0].UUID)

		// With our binary in its place, the stock shim's `delete` is ours.
		var bootstrap struct{ Address string }
		h.NoError(json.Unmarshal([]byte(h.read(bundles+"/pause/bootstrap.json")), &bootstrap))
		h.NoError(shell.Copy(node.StockShim, node.Shim))
		events := h.recordEvents()
		h.NoError(unix.Kill(shimOf(pause), unix.SIGKILL))
		events.through("delete pause")
		// Its socket is not ours to remove.
		h.NoError(os.Remove(strings.TrimPrefix(bootstrap.Address, "unix://")))
	})
}
