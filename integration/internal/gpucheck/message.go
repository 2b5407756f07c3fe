package gpucheck

import (
	"encoding/json"
	"fmt"
	"sync"

	"nvshim/integration/internal/capture"
)

// message is a line that a phase writes to its parent. One of its fields is set.
type message struct {
	// Note is text for the report.
	Note     string        `json:"note,omitempty"`
	Entry    *entry        `json:"entry,omitempty"`
	Step     *capture.Step `json:"step,omitempty"`
	Findings *findings     `json:"findings,omitempty"`
	// Output belongs to Step.
	Output []byte `json:"output,omitempty"`
}

// entry is a file for the capture.
type entry struct {
	Name    string
	Content []byte
}

// findings are what the container phase and its sandbox need to know of the host.
type findings struct {
	NoGPU, Simulated bool
	// DriverFiles are the paths of the driver's regular files and links.
	DriverFiles []string
	Nodes       []string
	// Mounts are the host's mounts that the sandbox must share to see the driver and
	// PyTorch.
	Mounts  []string
	PyTorch pyTorch
}

// sender writes a phase's messages to the parent. It is safe for concurrent use, because a
// step that was abandoned at its time limit may still be running.
type sender struct {
	mu      sync.Mutex
	encoder *json.Encoder
}

func (s *sender) send(m message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A write fails only if the parent has gone, and then a signal ends the phase.
	_ = s.encoder.Encode(m)
}

func (s *sender) note(text string) {
	s.send(message{Note: text})
}

// keep puts a file into the capture.
func (s *sender) keep(name string, content []byte) {
	s.send(message{Entry: &entry{Name: name, Content: content}})
}

func keepJSON[T any](s *step, name string, value T) error {
	content, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return fmt.Errorf("encode %s: %w", name, err)
	}
	s.keep(name, content)
	return nil
}
