//go:build integration && kubernetes

package integration

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/fleet"
	"nvshim/integration/internal/image"
	"nvshim/integration/internal/simgpu"
)

// killDRADriver gives the driver no chance to finish a step. Its pod is replaced, which spares the test
// kubelet's back-off.
func (f fleetBed) killDRADriver(n *fleet.Node) {
	f.Helper()
	f.eventually("the driver runs", func() bool {
		pids := n.Pids("nvshim-dra ")
		return len(pids) == 1 && unix.Kill(pids[0], unix.SIGKILL) == nil
	})
	f.kubectl("delete", "pods", inChart, "--selector=app.kubernetes.io/name=nvshim-dra", "--force")
}

func (f fleetBed) killKubelet(n *fleet.Node) {
	f.Helper()
	f.must(n, "sh", "-c", "systemctl kill --kill-whom=main --signal=KILL kubelet; systemctl restart kubelet")
}

// awaitRestarts waits longer than other checks do. After a reboot, kubelet may try a pod before the
// driver has registered, and then waits up to a minute and a half.
func (f fleetBed) awaitRestarts(pod string, count int) {
	f.Helper()
	f.kubectl("wait", "pod/"+pod, "--timeout=3m", fmt.Sprint("--for=jsonpath={.status.containerStatuses[0].restartCount}=", count))
	f.await("^true$", "get", "pod", pod, "--output=jsonpath={.status.containerStatuses[0].started}")
}

func TestFleetDRAKeepsClaimsThroughRestartsAndReboots(t *testing.T) {
	onDRAFleet(t, oneGPUNode, func(f fleetBed, nodes map[string]*fleet.Node) {
		node := nodes["gpu"]
		gpus := f.gpusOf(node)
		claimOf := func(gpu simgpu.GPU) string { return claimWhere("gpu.nvidia.com", "gpu.uuid == '"+gpu.UUID+"'", "") }
		f.installChart("--set=dra.enabled=true")
		before := f.awaitDevices(4)
		f.apply(manifestOf(claimPod{name: "keeper", devices: claimOf(gpus[0])}, claimPod{name: "doomed", devices: claimOf(gpus[1])},
			claimPod{name: "stubborn", devices: claimOf(gpus[2]), script: "trap '' TERM; exec sleep 999", spec: "terminationGracePeriodSeconds: 70,"}))
		f.Equal([]string{"2 driver", "3 driver", "0 driver"}, []string{f.reportOf("keeper"), f.reportOf("doomed"), f.reportOf("stubborn")})

		// The scheduler hands the GPU on at once, while the container takes its whole grace period to die.
		// kubelet unprepares the claim within 60 seconds all the same.
		f.kubectl("delete", "pod", "stubborn", "--wait=false")
		f.awaitEvent("stubborn", "Stopping container")
		f.kubectl("delete", "pod", "stubborn", "--force")
		f.apply(claimPod{name: "heir", devices: claimOf(gpus[2])}.String())
		f.await("^gpu$", "get", "pod", "heir", "--output=jsonpath={.spec.nodeName}")
		f.await("keeping the claim's devices until the container in the cgroup /kubepods", "logs", inChart, "daemonset/nvshim-dra")
		f.Len(node.Pids("sleep 999"), 1)
		f.kubectl("wait", "pod/heir", "--for=condition=Ready", "--timeout=3m")
		f.Equal("0 driver", f.reportOf("heir"))
		f.Empty(node.Pids("sleep 999"))

		f.killDRADriver(node)
		f.awaitRollout()
		// A kubelet that starts deletes the node's slices. The library alone would take 30 seconds to replace them.
		f.killKubelet(node)
		f.await("(?s)registered.*registered", "logs", inChart, "daemonset/nvshim-dra")
		registered := time.Now()
		f.awaitDevices(4)
		f.Less(time.Since(registered), 20*time.Second)
		f.apply(claimPod{name: "later"}.String())
		f.kubectl("wait", "pod/later", "--for=condition=Ready", "--timeout=3m")
		f.Equal("1 driver", f.reportOf("later"))
		f.kubectl("delete", "pod", "later", "heir")

		// Every GPU comes back with another index and another minor.
		renumbered := slices.Clone(gpus)
		for i := range renumbered {
			renumbered[i].UUID, renumbered[i].Minor = gpus[(i+1)%4].UUID, gpus[(i+2)%4].Minor
		}
		f.NoError(node.RebootWith(func() error { return simgpu.Replace(renumbered) }))
		f.awaitRestarts("keeper", 1)
		f.Equal(fmt.Sprint(renumbered[3].Minor, " driver"), f.reportOf("keeper"))
		f.Equal([]string{gpus[0].UUID}, uuidsIn(f.kubectl("exec", "keeper", "--", "nvidia-smi", "-L")))
		f.ElementsMatch(strings.Split(before, "\n"), strings.Split(f.awaitDevices(4), "\n"))

		f.NoError(node.RebootWith(simgpu.ShowPCIDevices))
		f.awaitCondition("gpu", "GPUsHealthy", "^False GPUsNotOffered")
		f.kubectl("delete", "pod", "doomed", "keeper", "--timeout=2m")
		f.eventually("the claims are unprepared", func() bool { return f.must(node, "sh", "-c", claimFiles) == "" })
		f.NoDirExists(node.Path("/proc/driver/nvidia"))

		f.NoError(node.Do(func() error { return simgpu.LoadModule(simgpu.Version) }))
		f.awaitDevices(4)
	})
}

func TestFleetDRAChurnsPodsThroughKills(t *testing.T) {
	const pods, gpus = 100, 8
	// Each pod locks a file on the node that is named after its GPU, which fails if another pod has that GPU.
	const script = `gpu=$(echo /dev/nvidia[0-9]*); nvidia-smi -L && flock --nonblock /books/${gpu#/dev/} sleep 1`
	onDRAFleet(t, oneGPUNode, func(f fleetBed, nodes map[string]*fleet.Node) {
		node := nodes["gpu"]
		f.NoError(node.Do(func() error { return simgpu.Plug(gpus) }))
		f.NoError(image.AddProgram(debianRoot, "flock"))
		f.importImages(f.packImage(toolsImage, debianRoot, ocispec.ImageConfig{}))
		f.installChart("--set=dra.enabled=true")
		f.awaitDevices(gpus)
		f.apply(claimTemplate("gpu", oneGPUClaim) + fmt.Sprintf(`---
{apiVersion: batch/v1, kind: Job, metadata: {name: churn}, spec: {completions: %d, parallelism: %d, backoffLimit: 50, template: {spec: {
  restartPolicy: Never, resourceClaims: [{name: gpu, resourceClaimTemplateName: gpu}],
  volumes: [{name: books, hostPath: {path: /run/books, type: DirectoryOrCreate}}],
  containers: [{name: main, image: %q, command: [sh, -c, %q], resources: {claims: [{name: gpu}]}, volumeMounts: [{name: books, mountPath: /books}]}]}}}}`,
			pods, gpus+4, toolsImage, script))

		kills := 0
		for deadline, done := time.Now().Add(8*time.Minute), 0; done < pods; time.Sleep(rand.N(time.Second)) {
			f.True(time.Now().Before(deadline), "only %d pods have succeeded", done)
			done, _ = strconv.Atoi(f.kubectl("get", "job", "churn", "--output=jsonpath={.status.succeeded}"))
			if done < pods && done >= 12*(kills+1) {
				kills++
				if kills%3 == 0 {
					f.killKubelet(node)
				} else {
					f.killDRADriver(node)
				}
			}
		}
		f.GreaterOrEqual(kills, 6)
		// A kubelet that is killed while it starts a container makes that start fail.
		ends := f.kubectl("get", "pods", `--output=jsonpath={range .items[*].status.containerStatuses[*].state.terminated}{.reason} {.message}{"\n"}{end}`)
		f.Empty(regexp.MustCompile(`(?m)^(Completed |StartError .*context canceled.*)\n`).ReplaceAllString(ends, ""))
		f.Len(strings.Fields(f.must(node, "ls", "/run/books")), gpus)
		f.eventually("no file is left", func() bool { return f.must(node, "sh", "-c", claimFiles) == "" })
	})
}
