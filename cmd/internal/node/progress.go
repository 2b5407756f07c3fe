package node

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"nvshim/cmd/internal/node/setup"
)

// phase is how far the node has come.
type phase int

const (
	// starting means that this process knows nothing of the node yet.
	starting phase = iota
	// absent means that the node does not have the runtime and is not to get it.
	absent
	installing
	waitingForDriver
	installed
	failed
	previewed
	// inUse means that a removal waits for pods, and has changed nothing yet.
	inUse
	removing
)

// labelChoice says what becomes of the label that lets pods onto the node.
type labelChoice int

const (
	// keepLabel leaves the node as an earlier installer has left it. Taking the label off would end
	// the device plugin, and make kubelet reject running pods at its next start.
	keepLabel labelChoice = iota
	setLabel
	clearLabel
)

// goal is what the installer is asked for. id tells one request for dependents from the next.
type goal struct {
	action setup.Action
	id     string
}

// outcome is the result of a task.
type outcome struct {
	setup.Result
	action setup.Action
	// skipped means that the host was not asked, because the action does not concern it.
	skipped bool
	// hasGPU is set with skipped, for a node that is about to get the runtime.
	hasGPU bool
}

const (
	firstRetry = 2 * time.Second
	// lastRetry is long, because a change of the driver or of containerd brings the next try forward.
	lastRetry = 5 * time.Minute
	// lastPodRetry applies while the node waits for pods.
	lastPodRetry = 10 * time.Second
)

// progress decides which task comes next, and when. It does no I/O.
type progress struct {
	goal   goal
	phase  phase
	detail string
	label  labelChoice
	// answer is the value of the annotation that answers a request for dependents, or "".
	answer string
	// socket and config are the paths of containerd's socket and config file, once those are known.
	socket, config string
	// hasInstalled is set once an installation has succeeded. isReadyForPlugin may be set earlier.
	// A removal clears both.
	hasInstalled, isReadyForPlugin bool

	// due is when the next task starts, or zero if the goal has been reached. delay is the last wait.
	due   time.Time
	delay time.Duration
}

func (p *progress) aimAt(next goal) {
	if next == p.goal {
		return
	}
	p.goal, p.answer, p.due, p.delay = next, "", time.Now(), 0
	// Whatever was asked before, a new removal starts by looking for dependents.
	if p.phase == removing || p.phase == inUse {
		p.phase = starting
	}
}

// repeatInstall has an installation checked again at once.
func (p *progress) repeatInstall() {
	if p.goal.action == setup.Install {
		p.due, p.delay = time.Now(), 0
	}
}

// nextAction returns "" if no task is due.
func (p *progress) nextAction() setup.Action {
	switch {
	case p.due.IsZero() || time.Now().Before(p.due):
		return ""
	case p.goal.action == setup.Remove && p.phase != removing:
		return setup.ListDependents
	default:
		return p.goal.action
	}
}

// take records the outcome of a task for the present goal. ownPods are the starts of the names of
// the device plugin's and the DRA driver's pods, which leave with the label.
func (p *progress) take(o outcome, ownPods ...string) {
	p.socket, p.config = cmp.Or(o.Socket, p.socket), cmp.Or(o.Config, p.config)
	p.isReadyForPlugin = p.isReadyForPlugin || o.IsReadyForPlugin
	others := slices.DeleteFunc(slices.Clone(o.Dependents), func(pod string) bool {
		return slices.ContainsFunc(ownPods, func(start string) bool { return strings.HasPrefix(pod, start) })
	})
	switch p.goal.action {
	case setup.ListDependents:
		answer, _ := json.Marshal(removalAnswer{ID: p.goal.id, Pods: setup.Abridge(others), Failure: o.Failure})
		p.answer = string(answer)
	case setup.Remove:
		p.takeRemoval(o, others)
	case setup.Preview:
		p.takePreview(o)
	case setup.Install:
		p.takeInstall(o)
	}
}

func (p *progress) takeInstall(o outcome) {
	switch {
	case o.skipped && o.hasGPU:
		p.phase, p.detail, p.due = installing, "", time.Now()
	case o.skipped:
		p.phase, p.label = absent, clearLabel
		// A GPU can be plugged into a running machine.
		p.retry(lastRetry)
	case o.Failure != "":
		p.phase, p.detail = failed, o.Failure
		if o.Lacks {
			p.label = clearLabel
		}
		p.retry(lastRetry)
	case o.AwaitsPlugin:
		p.phase, p.detail = installing, ""
		p.retry(lastPodRetry)
	case o.NoDriver != "":
		p.phase, p.detail, p.hasInstalled = waitingForDriver, o.NoDriver, true
		p.retry(lastRetry)
	default:
		p.phase, p.detail, p.label, p.hasInstalled = installed, "", setLabel, true
	}
}

func (p *progress) takePreview(o outcome) {
	switch {
	case o.skipped:
		p.phase = absent
	case o.Failure != "":
		p.phase, p.detail = failed, o.Failure
		p.retry(lastRetry)
	default:
		p.phase = previewed
	}
}

func (p *progress) takeRemoval(o outcome, others []string) {
	switch {
	case o.skipped:
		p.phase, p.label = absent, clearLabel
	case o.Failure != "":
		p.phase, p.detail = failed, o.Failure
		p.retry(lastRetry)
	case o.NeedsDRADriver:
		// kubelet may have prepared a claim just before the label came off. The label brings the driver's pod back.
		p.phase, p.detail, p.label = inUse, setup.Abridge(others), setLabel
		p.retry(lastPodRetry)
	case o.action == setup.ListDependents && len(others) > 0:
		p.phase, p.detail = inUse, setup.Abridge(others)
		p.retry(lastPodRetry)
	case o.action == setup.ListDependents:
		p.phase, p.detail, p.label = removing, "", clearLabel
		p.hasInstalled, p.isReadyForPlugin = false, false
		p.due, p.delay = time.Now(), 0
	case len(o.Dependents) > 0:
		p.detail = setup.Abridge(o.Dependents)
		p.retry(lastPodRetry)
	default:
		p.phase = absent
	}
}

// retry schedules the next task, twice as far off as the last. An earlier time that is set already stays.
func (p *progress) retry(longest time.Duration) {
	if p.due.IsZero() {
		p.delay = min(max(2*p.delay, firstRetry), longest)
		p.due = time.Now().Add(p.delay)
	}
}
