package cgroup

import (
	"path/filepath"
	"strings"
	"sync"
)

// podKills tells whether a pod's cgroup has counted an OOM kill that none of its containers has
// reported. That count outlasts the containers' cgroups, and one shim watches all of them.
// A nil *podKills knows of no kill.
type podKills struct {
	pod folder
	// mu guards explained, which is the pod's count when the latest OOM was reported.
	mu        sync.Mutex
	explained uint64
}

var (
	// podsMutex guards pods, which has one entry in a pod's shim and none in any other.
	podsMutex sync.Mutex
	pods      = map[folder]*podKills{}
)

// podKillsOf returns nil unless the cgroup's parent belongs to a Kubernetes pod. Any other parent may
// also count the kills of programs that this shim does not watch.
func podKillsOf(container folder) *podKills {
	pod := folder(filepath.Dir(string(container)))
	if !strings.Contains(string(pod), "kubepods") {
		return nil
	}
	podsMutex.Lock()
	defer podsMutex.Unlock()
	if pods[pod] == nil {
		pods[pod] = &podKills{pod: pod}
		pods[pod].explainAll()
	}
	return pods[pod]
}

// explainAll marks all kills that the pod has counted so far as reported. It returns true if any of
// them had not been marked before.
func (p *podKills) explainAll() bool {
	if p == nil {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	before := p.explained
	p.explained = max(before, p.pod.table("memory.events")["oom_kill"])
	return p.explained > before
}
