package node

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/containerd/log"

	"nvshim/cmd/internal/node/hostns"
	"nvshim/cmd/internal/node/setup"
	"nvshim/cmd/internal/text"
	"nvshim/gpu"
	"nvshim/internal/fileid"
)

func (i *installer) currentGoal() goal {
	switch {
	case i.removal.action == setup.ListDependents:
		return goal{setup.ListDependents, i.removal.id}
	case i.removal.action == setup.Remove || i.node.Labels[enabledLabel] == "false":
		return goal{action: setup.Remove}
	case i.config.DryRun:
		return goal{action: setup.Preview}
	default:
		return goal{action: setup.Install}
	}
}

// startTask starts the task that is due, if the Node is ready for it. The goal changes only between
// tasks, so that each outcome belongs to the present goal.
func (i *installer) startTask(ctx context.Context) {
	if i.busy {
		return
	}
	next := i.currentGoal()
	if i.progress.goal.action == setup.Remove && next.action == setup.Install && !i.releaseExists(ctx) {
		return
	}
	i.progress.aimAt(next)
	action := i.progress.nextAction()
	isLabelled, isAnnounced := i.node.Labels[readyLabel] != "", i.node.Condition(readyCondition).Status != ""
	// A removal waits until the label is off, so that no new pod arrives. An installation waits until the
	// node has its condition, because the removal job finds the nodes that have the runtime by that.
	if action == "" || (action == setup.Remove && isLabelled) || (i.progress.phase == installing && !isAnnounced) {
		return
	}
	request := setup.Request{
		Wanted: i.config.Wanted, Action: action, Attempt: i.config.PodUID, MayLoadDriver: !isLabelled,
		IsRepeat: i.progress.hasInstalled, PluginUsesCDI: i.plugin.usesCDI && i.plugin.refusal == "",
	}
	i.busy, i.progress.due = true, time.Time{}
	go func() { i.outcomes <- runTask(request, isAnnounced) }()
}

// releaseExists tells a removal that was called off from one that is complete. In both cases the
// request disappears, but in the second Helm has deleted the DaemonSet, and this pod is about to end.
func (i *installer) releaseExists(ctx context.Context) bool {
	if time.Now().Before(i.nextReleaseCheck) {
		return false
	}
	_, err := i.api.DaemonSet(ctx, i.config.Namespace, installerName)
	if err != nil {
		i.nextReleaseCheck = time.Now().Add(publishDelay)
	}
	return err == nil
}

func runTask(request setup.Request, isAnnounced bool) outcome {
	var concernsNode bool
	err := hostns.Do(func() error {
		// A node that has the runtime keeps getting upgrades, even if its GPUs have fallen off the bus.
		isRemoval := request.Action == setup.Remove || request.Action == setup.ListDependents
		concernsNode = request.IsInstalled() || (!isRemoval && gpu.IsPresent())
		return nil
	})
	if err != nil {
		return outcome{action: request.Action, Result: setup.Result{Failure: err.Error()}}
	}
	if !concernsNode || (request.Action == setup.Install && !isAnnounced) {
		return outcome{action: request.Action, skipped: true, hasGPU: concernsNode}
	}
	return outcome{action: request.Action, Result: setup.Send(request)}
}

func (i *installer) finish(o outcome) {
	for _, note := range o.Notes {
		if o.action == setup.Preview {
			// The logger would quote the diff, and the setting that is meant to be pasted.
			_, _ = fmt.Fprintln(os.Stdout, text.Printable(note))
		} else {
			log.L.Info(text.Printable(note))
		}
	}
	i.busy = false
	i.progress.take(o, i.config.Namespace+"/"+pluginName+"-", i.config.Namespace+"/"+draName+"-")
	debug.FreeOSMemory()
}

// hostFacts are the facts whose change calls for another look at the installation.
type hostFacts struct {
	hasDriver bool
	socket    fileid.ID
	// config stands for containerd's config file and its usual folder of drop-in files.
	config [2]fileid.ID
}

// readHost ignores errors, because each task reports a host that cannot be entered. The paths may be empty.
func readHost(socket, config string) (facts hostFacts) {
	_ = hostns.Do(func() error {
		facts = hostFacts{hasDriver: gpu.IsDriverLoaded(), socket: fileid.Of(socket)}
		if config != "" {
			facts.config = [2]fileid.ID{fileid.Of(config), fileid.Of(filepath.Join(filepath.Dir(config), "conf.d"))}
		}
		return nil
	})
	return facts
}
