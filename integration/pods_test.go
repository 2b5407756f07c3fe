//go:build integration && (kubernetes || node)

package integration

import (
	"cmp"
	"flag"
	"fmt"
	"os"

	"nvshim/integration/internal/sandbox"
)

var kubernetesFolder = flag.String("kubernetes", "", "folder with Kubernetes' programs, if they are not on PATH")

// provideKubernetes puts the programs of -kubernetes on PATH, both here and in the sandbox.
func provideKubernetes(config *sandbox.Config) {
	if *kubernetesFolder != "" {
		config.Shared = append(config.Shared, *kubernetesFolder+"/..")
		_ = os.Setenv("PATH", *kubernetesFolder+":"+os.Getenv("PATH"))
	}
}

const (
	// cudaImage asks for all GPUs, as CUDA's images do.
	cudaImage = "localhost/cuda:1"
	// report prints the minors of the GPUs that open, then whether the driver is there.
	report = `for n in 0 1 2 3 4 5 6 7; do case $(check open /dev/nvidia$n) in *allowed) printf '%s ' $n;; esac; done; ` +
		`test -e /usr/lib/nvidia-host && nvidia-smi >/dev/null && printf driver; echo`
)

// pod describes one with a container named main. Its text fields are YAML.
type pod struct {
	name, namespace string
	limits          string // such as "nvidia.com/gpu: 1"
	script          string // after report
	container, spec string
}

func (p pod) String() string {
	return fmt.Sprintf(`---
{apiVersion: v1, kind: Pod, metadata: {name: %s, namespace: %s}, spec: {%s runtimeClassName: nvidia, terminationGracePeriodSeconds: 0,
  containers: [%s]}}
`, p.name, cmp.Or(p.namespace, "default"), p.spec, containerSpec("main", p.limits, p.script, p.container))
}

func containerSpec(name, limits, script, more string) string {
	return fmt.Sprintf("{%s name: %s, image: %q, command: [sh, -c, %q], resources: {limits: {%s}}}",
		more, name, cudaImage, report+"; "+cmp.Or(script, "exec sleep 1000"), limits)
}

const (
	oneGPU  = "nvidia.com/gpu: 1"
	setsAll = "env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}, {name: NVIDIA_IMEX_CHANNELS, value: '1'}, {name: NVIDIA_GDRCOPY, value: enabled}],"
)
