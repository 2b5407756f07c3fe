package node

import (
	"maps"
	"slices"
	"strings"

	"nvshim/cmd/internal/kube"
	"nvshim/cmd/internal/text"
)

// What the installer reads from its Node, and what it writes there.
const (
	// readyLabel is what the RuntimeClass, the device plugin and the DRA driver select on.
	readyLabel = "nvshim/ready"
	// enabledLabel, set to "false" by an operator, takes the runtime off one node.
	enabledLabel = "nvshim/enabled"
	configLabel  = "nvidia.com/device-plugin.config"
	// ownedAnnotation lists the GPU labels that the installer has set, so that it can take them off again.
	ownedAnnotation  = "nvshim/labels"
	answerAnnotation = "nvshim/removal"

	readyCondition  = "NvshimReady"
	healthCondition = "GPUsHealthy"
)

// description is what the Node should show.
type description struct {
	label labelChoice
	// gpuLabels is nil if the present ones stay.
	gpuLabels map[string]string
	answer    string
	// conditions are those to change. An empty Status removes one.
	conditions []kube.Condition
	// isSettled is set if the installer has done all that it can and nothing has failed. A rolling
	// upgrade goes on to other nodes only then.
	isSettled bool
}

// describe does no I/O. servesPods says whether the device plugin or the DRA driver belongs on the node.
func describe(p progress, plugin pluginLink, servesPods bool) description {
	d := description{label: p.label, answer: p.answer, isSettled: true}
	ready := func(status, reason, message string) {
		d.conditions = append(d.conditions, kube.Condition{Type: readyCondition, Status: status, Reason: reason, Message: shorten(message)})
	}
	// The plugin cannot start without a config, so the label that brings it waits for one.
	if p.label == setLabel && !plugin.canStart() {
		d.label = keepLabel
	}
	switch p.phase {
	case starting:
		d.isSettled = false
	case absent:
		ready("", "", "")
	case installing:
		ready(kube.False, "Installing", strings.TrimSuffix("the installer is setting up the runtime: "+plugin.configProblem(), ": "))
		d.isSettled = false
	case waitingForDriver:
		ready(kube.False, "WaitingForDriver", p.detail)
	case failed:
		ready(kube.False, reasonFailed, p.detail)
		d.isSettled = false
	case previewed:
		ready(kube.False, "DryRun", "installer.dryRun is set, and the installer's log shows what it would change")
	case inUse:
		ready(kube.True, reasonInUse, "the runtime stays until these pods are gone, so drain the node: "+p.detail)
	case removing:
		ready(kube.False, "Removing", strings.TrimSuffix("the runtime is removed when the last pods have ended: "+p.detail, ": "))
	case installed:
		d.isSettled = plugin.canStart()
		switch problem := plugin.configProblem(); {
		case problem != "" && plugin.hasConfig:
			ready(kube.True, reasonBadConfig, "the device plugin keeps its last good config: "+problem)
		case problem != "":
			ready(kube.False, reasonBadConfig, problem)
		case plugin.canStart():
			ready(kube.True, "Installed", "containerd runs the handler nvidia")
		}
	}

	switch {
	case servesPods && plugin.hasLooked:
		d.gpuLabels = plugin.labels
		d.conditions = append(d.conditions, plugin.health())
	case !servesPods && p.phase != starting:
		d.gpuLabels = map[string]string{}
		// This comes first, because the removal job takes a node without readyCondition for finished.
		d.conditions = slices.Insert(d.conditions, 0, kube.Condition{Type: healthCondition})
	}
	return d
}

// The reasons of readyCondition that need an operator.
const (
	reasonFailed    = "Failed"
	reasonBadConfig = "BadPluginConfig"
	reasonInUse     = "InUse"
)

// shorten makes a message printable, and short enough for an event.
func shorten(message string) string {
	const limit = 1000
	message = text.Printable(message)
	if len(message) <= limit {
		return message
	}
	return strings.ToValidUTF8(message[:limit], "") + "…"
}

// patchFor returns what has to change in the node's labels and annotations.
func (d description) patchFor(node kube.Node) kube.MetadataPatch {
	patch := kube.MetadataPatch{Labels: map[string]*string{}, Annotations: map[string]*string{}}
	// An empty value stands for no key.
	want := func(changes map[string]*string, present map[string]string, key, value string) {
		switch old, found := present[key]; {
		case value == "" && found:
			changes[key] = nil
		case value != old:
			changes[key] = &value
		}
	}
	switch d.label {
	case setLabel:
		want(patch.Labels, node.Labels, readyLabel, "true")
	case clearLabel:
		want(patch.Labels, node.Labels, readyLabel, "")
	case keepLabel:
	}
	want(patch.Annotations, node.Annotations, answerAnnotation, d.answer)
	if d.gpuLabels == nil {
		return patch
	}
	keys := slices.Sorted(maps.Keys(d.gpuLabels))
	for _, key := range slices.Concat(keys, strings.Split(node.Annotations[ownedAnnotation], ",")) {
		if isGPULabel(key) {
			want(patch.Labels, node.Labels, key, d.gpuLabels[key])
		}
	}
	want(patch.Annotations, node.Annotations, ownedAnnotation, strings.Join(keys, ","))
	return patch
}
