//go:build integration && kubernetes

package integration

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

func TestFleetChartRefusesMistakesInItsValues(t *testing.T) {
	var config sandbox.Config
	needKubernetes(t, &config)
	render := func(values ...string) (string, error) {
		return shell.Run("helm", append([]string{"template", "nvshim", chart}, values...)...)
	}
	for _, c := range []struct{ value, expected string }{
		{"--set=image.tag=1.2.3", `image: "localhost/nvshim:1.2.3"`},
		{"--set=image.tag=20261229", `image: "localhost/nvshim:20261229"`},
		{"--set=image.repository=registry.example:5000/gpu/nvshim,image.digest=sha256:" + strings.Repeat("a", 64), `"registry.example:5000/gpu/nvshim@sha256:aaa`},
		{"--set=podMonitor.enabled=true", "(?s)--listen=:9435.*kind: PodMonitor"},
		{"--set=devicePlugin.sysAdmin=true", `add:\s+- SYS_ADMIN\s+drop:\s+- ALL`},
		{"--set-string=maxUnavailable=2", `maxUnavailable: 2\n`},
		{"--set=settings.accept_env_when_unprivileged=false", `- SYS_ADMIN`},
		{"--set=nodeSelector=null,podLabels=null,devicePlugin.nodeSelector=null,podMonitor.labels=null,podMonitor.enabled=true", `nvshim/ready: "true"`},
		{"--set=installer.restartTimeout=1m0s,settings.probe_timeout=0.5s", `--restart-timeout=1m0s`},
		{"--set=settings=null", `trusted_namespaces = \[\]`},
	} {
		output, err := render(c.value)
		require.NoError(t, err, c.value)
		require.Regexp(t, c.expected, output, c.value)
		require.Equal(t, 1, strings.Count(output, "privileged: true"), c.value)
	}
	for _, c := range []struct{ value, named string }{
		{"--set=runtime.isDefault=false", "isDefault"},
		{"--set=image=localhost/nvshim:local", "image"},
		{"--set=settings.trusted_pod={a/b}", "trusted_pod"},
		{"--set=settings.trusted_pods={dcgm-exporter}", "trusted_pods"},
		{"--set=settings.requirements=enforced", "requirements"},
		{"--set=devicePlugin.config.flags.migStrategy=mixd", "migStrategy"},
		{"--set=devicePlugin.configs.shared.sharing.timeslicing.renameByDefault=true", "timeslicing"},
		{"--set=devicePlugin.defaultConfig=missing", "defaultConfig"},
		{"--set=devicePlugin.existingConfigMap=mine,devicePlugin.config.flags.migStrategy=mixed", "existingConfigMap"},
		{"--set=installer.hostFolder=/usr/local", "hostFolder"},
		{"--set=installer.hostFolder=/run/nvshim", "hostFolder"},
		{"--set=removal.timeout=0s", "timeout"},
		{"--set=maxUnavailable=0", "maxUnavailable"},
	} {
		output, err := render(c.value)
		require.Error(t, err, c.value)
		require.Contains(t, output, c.named, c.value)
	}
}
