package monitor

import (
	"slices"

	"github.com/containerd/log"
)

// Warnings keeps a loop from logging the same warning in every round. It holds the current
// warnings of each topic.
type Warnings map[string][]string

// Set replaces the warnings of a topic, and logs those that are new.
func (w Warnings) Set(topic string, warnings []string) {
	for _, warning := range warnings {
		if !slices.Contains(w[topic], warning) {
			log.L.Warn(warning)
		}
	}
	w[topic] = warnings
}

// SetError is Set for one error, which may be nil.
func (w Warnings) SetError(topic string, err error) {
	if err == nil {
		delete(w, topic)
		return
	}
	w.Set(topic, []string{err.Error()})
}
