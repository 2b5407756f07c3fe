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
		{`--set-json=devicePlugin.config.sharing.timeSlicing.resources=[{"name": "gpu", "replicas": 2, "memory": "1.5Gi", "fallback": "whole"}]`, `memory: 1.5Gi`},
		{"--set=dra=null", `name: nvshim-device-plugin`},
		{"--set=dra.enabled=true", `(?s)command: \[nvshim, dra\].*drop:\s+- ALL.*default/nvshim-dra-\?{5}.*- --dra\n.*extendedResourceName: nvidia.com/gpu\n`},
		{"--set=dra.enabled=true,dra.sharing.enabled=true,dra.sharing.fallback=scheduling-only", `--sharing=true\s+- --sharing-fallback=scheduling-only`},
		{"--set=dra.enabled=true,dra.excludeDevices={0,GPU-a},devicePlugin.config.exclude=0", `--exclude-devices=0,GPU-a"`},
		{"--set=dra.enabled=true,podMonitor.enabled=true", `(?s)--listen=:9437.*name: metrics\s+containerPort: 9437.*kind: PodMonitor`},
		{"--set=dra.enabled=true,devicePlugin.kubeletRoot=/k/", `(?s)mountPath: "/k/plugins_registry".*path: "/k/plugins_registry"`},
		{"--set=dra.enabled=true,devicePlugin.hostPID=true,dra.hostPID=false", `serviceAccountName: nvshim-dra\s+hostPID: false`},
		// These keys are missing after an upgrade with --reuse-values.
		{"--set=dra.enabled=true,dra.sharing=null,dra.deviceClasses=null,dra.args=null", `(?s)--sharing-fallback=whole.*extendedResourceName`},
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
		{`--set-json=devicePlugin.config.sharing.timeSlicing.resources=[{"name": "gpu", "replicas": 2, "memory": "10GB"}]`, "memory"},
		{"--set=dra.excludeDevices={GPU-typo}", "excludeDevices"},
		{"--set=dra.enable=true", "enable"},
		{"--set=dra.sharing.fallback=scheduling", "fallback"},
		{"--set=dra.deviceClasses.extendedResourceName=gpu", "extendedResourceName"},
		{"--set=dra.enabled=true,devicePlugin.configs.some.exclude=0", "dra.excludeDevices"},
		{"--set=dra.enabled=true,devicePlugin.args={--exclude-devices=1}", "dra.excludeDevices"},
	} {
		output, err := render(c.value)
		require.Error(t, err, c.value)
		require.Contains(t, output, c.named, c.value)
	}

	output, err := render("--values="+chart+"/values-gpu-operator.yaml", "--set=dra.enabled=true,dra.deviceClasses.create=false")
	require.NoError(t, err)
	require.Regexp(t, `(?s)serviceAccountName: nvshim-dra\n.*nvidia.com/gpu.deploy.client: "true"`, output)
	require.NotRegexp(t, "name: nvshim-device-plugin|--mig-strategy|kind: DeviceClass", output)
}
