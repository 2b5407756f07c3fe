package node

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/cmd/internal/node/setup"
)

const ownPods = "gpus/nvshim-device-plugin-"

// complete does what the loop does for one task, whether or not that is due yet.
func complete(p *progress, o outcome) setup.Action {
	if !p.due.IsZero() {
		p.due = time.Now()
	}
	o.action = p.nextAction()
	p.due = time.Time{}
	p.take(o, ownPods)
	return o.action
}

func withDependents(pods ...string) outcome {
	return outcome{Result: setup.Result{Dependents: pods}}
}

func TestWhatEachOutcomeOfAnInstallationLeadsTo(t *testing.T) {
	for _, c := range []struct {
		name    string
		outcome outcome
		phase   phase
		label   labelChoice
		retries bool
	}{
		{"success labels the node", outcome{}, installed, setLabel, false},
		{"a node without a GPU loses the label", outcome{skipped: true}, absent, clearLabel, true},
		{"a node with a GPU is announced first", outcome{skipped: true, hasGPU: true}, installing, keepLabel, true},
		{"a driver upgrade keeps the label", outcome{Result: setup.Result{NoDriver: "not loaded"}}, waitingForDriver, keepLabel, true},
		{"a failed upgrade keeps the label", outcome{Result: setup.Result{Failure: "no room"}}, failed, keepLabel, true},
		{"a failure without the handler takes the label off", outcome{Result: setup.Result{Failure: "rejected", Lacks: true}}, failed, clearLabel, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			var p progress
			p.aimAt(goal{action: setup.Install})
			require.Equal(t, setup.Install, complete(&p, c.outcome))
			require.Equal(t, c.phase, p.phase)
			require.Equal(t, c.label, p.label)
			require.Equal(t, c.retries, !p.due.IsZero())
		})
	}
}

func TestRetriesSlowDownUntilTheHostChanges(t *testing.T) {
	var p progress
	p.aimAt(goal{action: setup.Install})
	var delays []time.Duration
	for range 10 {
		complete(&p, outcome{Result: setup.Result{Failure: "no room"}})
		require.Empty(t, p.nextAction())
		delays = append(delays, p.delay)
	}
	require.Equal(t, []time.Duration{firstRetry, 2 * firstRetry}, delays[:2])
	require.Equal(t, lastRetry, delays[9])
	p.repeatInstall()
	require.Equal(t, setup.Install, p.nextAction())
}

func TestARemovalKeepsTheLabelWhileOtherPodsNeedTheRuntime(t *testing.T) {
	p := progress{phase: installed, label: setLabel}
	p.aimAt(goal{action: setup.Remove})
	require.Equal(t, setup.ListDependents, complete(&p, withDependents("default/trainer", ownPods+"abcde")))
	require.Equal(t, "default/trainer", p.detail)
	require.Equal(t, setLabel, p.label)

	require.Equal(t, setup.ListDependents, complete(&p, withDependents(ownPods+"abcde")))
	require.Equal(t, clearLabel, p.label)
	require.Equal(t, setup.Remove, complete(&p, withDependents(ownPods+"abcde")))
	require.Equal(t, removing, p.phase)
	require.Equal(t, setup.Remove, complete(&p, outcome{}))
	require.Equal(t, absent, p.phase)
	require.True(t, p.due.IsZero())
}

func TestAClaimThatSlipsIntoARemovalBringsTheDRADriverBack(t *testing.T) {
	p := progress{phase: installed, label: setLabel}
	p.aimAt(goal{action: setup.Remove})
	complete(&p, outcome{})
	require.Equal(t, clearLabel, p.label)

	claimed := outcome{Result: setup.Result{Dependents: []string{"claim default/late"}, NeedsDRADriver: true}}
	require.Equal(t, setup.Remove, complete(&p, claimed))
	require.Equal(t, setLabel, describe(p, pluginLink{isDRA: true}, true).label)
	require.Equal(t, "claim default/late", p.detail)

	require.Equal(t, setup.ListDependents, complete(&p, outcome{}))
	require.Equal(t, clearLabel, p.label)
	require.Equal(t, setup.Remove, complete(&p, outcome{}))
	require.Equal(t, absent, p.phase)
}

func TestAQuestionAboutDependentsChangesNothingButTheAnswer(t *testing.T) {
	p := progress{phase: installed, label: setLabel}
	p.aimAt(goal{setup.ListDependents, "first"})
	complete(&p, withDependents("default/trainer", ownPods+"abcde"))
	require.JSONEq(t, `{"id": "first", "pods": "default/trainer"}`, p.answer)
	require.Equal(t, installed, p.phase)
	require.Equal(t, setLabel, p.label)

	p.aimAt(goal{setup.ListDependents, "second"})
	require.Empty(t, p.answer)
	complete(&p, outcome{Result: setup.Result{Failure: "containerd is down"}})
	require.JSONEq(t, `{"id": "second", "failure": "containerd is down"}`, p.answer)
}
