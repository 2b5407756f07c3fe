// Package node is the installer that the Helm chart runs on each node.
//
// One loop owns all state. It watches its Node and two ConfigMaps, and looks at a few files of the
// host once a second. It has package setup change the host, one task at a time, and publishes the
// outcome as labels, conditions and events. It calls the API server only when something has changed.
// Ending the installer changes nothing on the node, so that an upgrade disturbs no pod.
package node

import (
	"context"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/containerd/log"

	"nvshim/cmd/internal/kube"
	"nvshim/cmd/internal/node/setup"
	"nvshim/cmd/internal/text"
	"nvshim/internal/fileid"
)

// The names of the chart's objects. A cluster has one release of the chart.
const (
	installerName = "nvshim-installer"
	pluginName    = "nvshim-device-plugin"
	draName       = "nvshim-dra"
	removalName   = "nvshim-removal"
)

const (
	tick = time.Second
	// publishDelay is the time between two attempts while the API server refuses our changes.
	publishDelay = 5 * time.Second
)

// Config holds the chart's values, and the identity of the pod.
type Config struct {
	setup.Wanted
	Node, Namespace, PodUID string
	// DryRun logs what an installation would change, in place of installing.
	DryRun bool
	// PluginConfigMap holds the device plugin's configs. DefaultPluginConfig is the key for a node
	// without the label, and may be empty.
	PluginConfigMap, DefaultPluginConfig string
	// Listen is the address of /metrics and /healthz.
	Listen string
}

type installer struct {
	config Config
	api    *kube.Client

	// node and removal are the latest copies from the API server.
	node    kube.Node
	removal removalRequest

	progress progress
	// busy is set while a task runs. The task sends its outcome on outcomes.
	busy     bool
	outcomes chan outcome
	// host is what the node looked like at the last tick.
	host hostFacts

	plugin  pluginLink
	events  eventQueue
	metrics *metrics
	// These are the earliest times at which to repeat a call that has failed.
	nextPublish, nextReleaseCheck time.Time
}

// Run manages the node until ctx ends.
func Run(ctx context.Context, config Config) error {
	// The installer is idle nearly all the time, on every node. By default, Go would keep memory for
	// each of the node's CPUs.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(25)

	api, err := kube.InCluster()
	if err != nil {
		return err
	}
	i := &installer{config: config, api: api, outcomes: make(chan outcome, 1), events: eventQueue{node: config.Node}, metrics: newMetrics()}
	i.plugin.isDRA = config.DRA
	stopHTTP, err := i.metrics.serve(config.Listen)
	if err != nil {
		return err
	}
	defer stopHTTP()
	i.host = readHost("", "")
	i.loop(ctx)
	return nil
}

func (i *installer) loop(ctx context.Context) {
	nodes := i.api.WatchNodes(ctx, i.config.Node)
	removals := i.api.WatchConfigMap(ctx, i.config.Namespace, removalName)
	// configs stays nil on a node that never gets the runtime, which saves the API server a watch.
	var configs <-chan map[string]kube.ConfigMap
	knowsRemoval := false
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case found := <-nodes:
			i.node = found[i.config.Node]
		case found := <-removals:
			i.removal, knowsRemoval = removalIn(found[removalName]), true
		case found := <-configs:
			i.plugin.takeConfigs(found, i.config.PluginConfigMap)
		case done := <-i.outcomes:
			i.finish(done)
		case <-ticker.C:
			i.lookAtHost()
		}
		if i.node.Name == "" || !knowsRemoval {
			continue
		}
		if i.progress.isReadyForPlugin && !i.config.DRA {
			if configs == nil {
				configs = i.api.WatchConfigMap(ctx, i.config.Namespace, i.config.PluginConfigMap)
			}
			i.plugin.provideConfig(i.node.Labels[configLabel], i.config.DefaultPluginConfig, !i.config.Default)
		} else if !i.servesPods() {
			// A removal deletes the plugin's files.
			i.plugin = pluginLink{isDRA: i.config.DRA, configs: i.plugin.configs, missing: i.plugin.missing}
		}
		i.publish(ctx)
		i.startTask(ctx)
	}
}

// servesPods reports whether the node has the runtime, and is to keep it for now.
func (i *installer) servesPods() bool {
	return i.progress.label == setLabel || (i.progress.label == keepLabel && i.node.Labels[readyLabel] != "")
}

func (i *installer) lookAtHost() {
	before := i.host
	i.host = readHost(i.progress.socket, i.progress.config)
	// Somebody may have taken the handler out of containerd's config, or out of a file that it imports.
	restarted := before.socket != (fileid.ID{}) && i.host.socket != (fileid.ID{}) && i.host.socket != before.socket
	if i.host.socket == (fileid.ID{}) {
		i.host.socket = before.socket
	}
	// The first look counts as a change too, because the task that found the file has read it earlier.
	edited := i.host.config != before.config
	if restarted || edited || (i.host.hasDriver && !before.hasDriver) {
		i.progress.repeatInstall()
	}
	if !i.servesPods() {
		return
	}
	for _, change := range i.plugin.readStatus(i.node.Condition(healthCondition)) {
		i.events.addForNode(change)
	}
	// While events wait for the API server, denials wait in their files.
	if i.events.isEmpty() {
		for _, d := range takeDenials() {
			i.metrics.countDenial(d.Namespace)
			i.events.addDenial(d)
		}
	}
}

// publish makes the Node show the present state, and sends the events that are waiting.
func (i *installer) publish(ctx context.Context) {
	if time.Now().Before(i.nextPublish) {
		return
	}
	wanted := describe(i.progress, i.plugin, i.servesPods())
	err := i.updateNode(ctx, wanted)
	if err == nil {
		err = i.events.send(ctx, i.api)
	}
	if err != nil && ctx.Err() == nil {
		log.L.Warnf("cannot report to the API server, and will try again: %s", text.Printable(err.Error()))
		i.nextPublish = time.Now().Add(publishDelay)
	}
	i.metrics.show(wanted, i.node, i.plugin)
}
