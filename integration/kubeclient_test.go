//go:build integration && kubernetes

package integration

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/cluster"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

// needKubernetes gives the sandbox Kubernetes' programs, or skips the test.
func needKubernetes(t *testing.T, config *sandbox.Config) {
	t.Helper()
	provideKubernetes(config)
	if missing := cluster.Missing(); len(missing) > 0 && !sandbox.Inside() {
		t.Skipf("the Kubernetes tests need %s: put them on PATH, or install micromamba and iproute2", strings.Join(missing, ", "))
	}
}

// kubeClient runs kubectl as the cluster's administrator, and fails the test if kubectl fails.
type kubeClient struct {
	t *testing.T
}

func (k kubeClient) kubectl(args ...string) string {
	k.t.Helper()
	output, err := cluster.Kubectl("", args...)
	require.NoError(k.t, err)
	return output
}

func (k kubeClient) apply(manifest string) {
	k.t.Helper()
	features, err := shell.Run(programs.Runc+"/runc", "features")
	require.NoError(k.t, err)
	if !regexp.MustCompile(`"seccomp": {\s*"enabled": true`).MatchString(features) {
		manifest = strings.ReplaceAll(manifest, "seccompProfile: {type: RuntimeDefault}", "")
	}
	_, err = cluster.Kubectl(manifest, "apply", "--filename=-")
	require.NoError(k.t, err)
}

// await waits until kubectl's output matches, and returns it.
func (k kubeClient) await(pattern string, args ...string) string {
	k.t.Helper()
	for deadline := time.Now().Add(3 * patience); ; time.Sleep(300 * time.Millisecond) {
		output, err := cluster.Kubectl("", args...)
		if err == nil && regexp.MustCompile(pattern).MatchString(output) {
			return output
		}
		if time.Now().After(deadline) {
			k.t.Fatalf("kubectl %s says %q (%v), not %s", strings.Join(args, " "), output, err, pattern)
		}
	}
}

// reportOf takes the arguments of `kubectl logs`.
func (k kubeClient) reportOf(args ...string) string {
	k.t.Helper()
	line, _, _ := strings.Cut(k.await("\n", append([]string{"logs"}, args...)...), "\n")
	return line
}

func (k kubeClient) deletePods() {
	k.t.Helper()
	k.kubectl("delete", "pods", "--all", "--grace-period=1")
}
