package node

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/log"
	"github.com/moby/sys/atomicwriter"

	"nvshim/cmd/internal/kube"
	"nvshim/cmd/internal/node/hostns"
	"nvshim/cmd/internal/node/setup"
	"nvshim/cmd/internal/pluginconfig"
	"nvshim/internal/pluginstatus"
	"nvshim/internal/problem"
)

// The chart mounts the folders of these host files into the device plugin's pod. The config is on
// disk, so that the last good one outlasts a reboot.
const (
	pluginConfigPath = setup.PluginConfigFolder + "/config.yaml"
	pluginStatusPath = "/run/containerd-shim-nvidia/plugin/status.json"
	// The DRA driver has a file of its own, because the two pods overlap when dra.enabled changes.
	draStatusPath = "/run/containerd-shim-nvidia/plugin/dra-status.json"
)

// pluginLink is the installer's side of the device plugin, which has no access to the API server.
type pluginLink struct {
	// isDRA is set if the DRA driver takes the plugin's place. It reports the same status, and has no config.
	isDRA bool

	// configs is nil until the API server has answered. It has no name if it does not exist.
	configs *kube.ConfigMap
	// missing is the error for a ConfigMap that does not exist.
	missing error
	// provided is the last config that was checked and written, or nil.
	provided *string
	// usesCDI is set if provided was given a CDI strategy.
	usesCDI bool
	// hasConfig is set if the host has a config, which may be from an earlier installer.
	hasConfig bool
	configErr error

	// hasLooked is set once the status file has been looked for. isRunning says whether it was current.
	hasLooked, isRunning bool
	// labels, unhealthy and notReady are from the last status that was current. labels is nil until then.
	labels, unhealthy map[string]string
	notReady          string
	// missingFeatures says what the DRA driver has to do without on this cluster.
	missingFeatures []string
	// refusal is the plugin's own reason for not using the config. During an upgrade, the plugin can be
	// of another release than the installer that has checked it.
	refusal string
}

// canStart reports whether the pod has all that it needs from the installer's loop.
func (p *pluginLink) canStart() bool {
	return p.isDRA || p.hasConfig
}

// configProblem returns "" if the node's config is the one in use, as far as is known.
func (p *pluginLink) configProblem() string {
	if p.configErr != nil {
		return p.configErr.Error()
	}
	return p.refusal
}

func (p *pluginLink) takeConfigs(found map[string]kube.ConfigMap, name string) {
	configs, exists := found[name]
	p.configs, p.missing = &configs, nil
	if !exists {
		p.missing = problem.Causef("the ConfigMap %s does not exist in the chart's namespace", name).Remedyf("create it, or correct devicePlugin.existingConfigMap")
	}
}

// chooseConfig returns the key that the node's label names. Without a label, it returns the default
// key, else "default", else the only key.
func chooseConfig(configs kube.ConfigMap, label, defaultKey string) (string, error) {
	keys := slices.Sorted(maps.Keys(configs.Data))
	key := cmp.Or(label, defaultKey, "default")
	switch {
	case slices.Contains(keys, key):
		return key, nil
	case label == "" && defaultKey == "" && len(keys) == 1:
		return keys[0], nil
	}
	return "", problem.Causef("the ConfigMap %s has no config named %s", configs.Name, key).
		Remedyf("set the node's label %s, or devicePlugin.defaultConfig, to one of [%s]", configLabel, strings.Join(keys, ", "))
}

// provideConfig writes the node's config for the plugin, if it is new and valid.
func (p *pluginLink) provideConfig(label, defaultKey string, useCDI bool) {
	if p.configs == nil {
		return
	}
	key, err := chooseConfig(*p.configs, label, defaultKey)
	content := p.configs.Data[key]
	p.configErr = cmp.Or(p.missing, err)
	if p.configErr == nil && p.provided != nil && *p.provided == content {
		return
	}
	var file []byte
	if p.configErr == nil {
		file, p.configErr = pluginconfig.ForPod(p.configs.Name+"/"+key, []byte(content), useCDI)
	}
	if p.configErr == nil {
		p.configErr = hostns.Do(func() error {
			return errors.Join(os.MkdirAll(filepath.Dir(pluginConfigPath), 0o755), atomicwriter.WriteFile(pluginConfigPath, file, 0o644))
		})
	}
	if p.configErr == nil {
		log.L.Infof("the device plugin has the config %s", key)
		p.provided, p.hasConfig, p.usesCDI = &content, true, useCDI
	} else if !p.hasConfig {
		p.hasConfig = hostns.Do(func() error { _, err := os.Stat(pluginConfigPath); return err }) == nil
	}
}

// readStatus returns what has changed since the last call. published is the Node's healthCondition.
func (p *pluginLink) readStatus(published kube.Condition) []notice {
	path := pluginStatusPath
	if p.isDRA {
		path = draStatusPath
	}
	var status pluginstatus.Status
	err := hostns.Do(func() (err error) {
		status, err = pluginstatus.Read(path)
		return err
	})
	return p.takeStatus(status, err == nil, published)
}

func (p *pluginLink) takeStatus(status pluginstatus.Status, exists bool, published kube.Condition) []notice {
	if !p.hasLooked {
		// An earlier installer has reported these already.
		p.unhealthy = map[string]string{}
		for _, match := range regexp.MustCompile(`(\S+) is out of service \(`).FindAllStringSubmatch(published.Message, -1) {
			p.unhealthy[match[1]] = ""
		}
	}
	p.hasLooked, p.isRunning = true, exists && !status.Starting && !status.Stopped
	if !p.isRunning {
		p.refusal = ""
		return nil
	}
	var notices []notice
	for _, device := range slices.Sorted(maps.Keys(status.Unhealthy)) {
		if _, known := p.unhealthy[device]; !known {
			notices = append(notices, notice{isWarning: true, reason: "GPUUnhealthy", message: outOfService(device, status.Unhealthy[device])})
		}
	}
	for _, device := range slices.Sorted(maps.Keys(p.unhealthy)) {
		if _, stillOut := status.Unhealthy[device]; !stillOut {
			notices = append(notices, notice{reason: "GPUReturned", message: device + " is no longer out of service"})
		}
	}
	if status.NotReady != "" && status.NotReady != p.notReady {
		notices = append(notices, notice{isWarning: true, reason: "GPUsNotOffered", message: status.NotReady})
	}
	p.unhealthy, p.notReady, p.refusal = status.Unhealthy, status.NotReady, status.ConfigError
	p.missingFeatures = status.Missing
	if status.Labels != nil {
		p.labels = acceptedLabels(status.Labels)
	}
	return notices
}

func outOfService(device, reason string) string {
	return fmt.Sprintf("%s is out of service (%s)", device, reason)
}

// health returns the Node's healthCondition.
func (p *pluginLink) health() kube.Condition {
	var faults []string
	for _, device := range slices.Sorted(maps.Keys(p.unhealthy)) {
		faults = append(faults, outOfService(device, p.unhealthy[device]))
	}
	condition := func(status, reason, message string) kube.Condition {
		return kube.Condition{Type: healthCondition, Status: status, Reason: reason, Message: shorten(message)}
	}
	switch {
	case !p.isRunning && p.isDRA:
		return condition(kube.Unknown, "DRADriverNotRunning", "the DRA driver is not running on this node")
	case !p.isRunning:
		return condition(kube.Unknown, "PluginNotRunning", "the device plugin is not running on this node")
	case p.notReady != "":
		return condition(kube.False, "GPUsNotOffered", strings.Join(append(faults, p.notReady), "; "))
	case len(faults) > 0:
		return condition(kube.False, "GPUUnhealthy", strings.Join(faults, "; "))
	default:
		return condition(kube.True, "NoFault", strings.Join(append([]string{"no GPU is out of service"}, p.missingFeatures...), "; "))
	}
}

// The plugin's pod is not privileged, so it must not be able to set the labels that steer the
// installer or GPU Operator. And one label that the API server finds invalid would block all.
// The patterns are compiled at their first use, because every command of the program would wait for that.
var (
	gpuLabelKey = lazyPattern(`^nvidia\.com/(cuda\.[a-z.-]*[a-z]|gpu\.(machine|family|compute\.(major|minor))|mig\.strategy|(mig|mps)\.capable|` +
		`[A-Za-z0-9][\w.-]*\.(product|count|replicas|memory|replica-memory|memory-limit|sharing-strategy|multiprocessors|slices\.[gc]i|engines\.[a-z]+))$`)
	labelValue = lazyPattern(`^[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?$`)
)

func lazyPattern(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

const maxLabelLength = 63

func isGPULabel(key string) bool {
	return gpuLabelKey().MatchString(key) && len(key) <= len("nvidia.com/")+maxLabelLength
}

func acceptedLabels(labels map[string]string) map[string]string {
	accepted := maps.Clone(labels)
	maps.DeleteFunc(accepted, func(key, value string) bool {
		return !isGPULabel(key) || !labelValue().MatchString(value) || len(value) > maxLabelLength
	})
	return accepted
}
