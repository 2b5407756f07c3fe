package gpucheck

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"nvshim/integration/internal/capture"
)

// The files in the output folder.
const (
	ReportFile  = "report.txt"
	CaptureFile = "capture.tar.gz"
)

// maxDetailLines is how much of a step's detail the report shows.
const maxDetailLines = 30

// results writes the report and the capture.
type results struct {
	folder   string
	out      io.Writer
	report   *os.File
	redactor redactor
	archive  capture.Writer
	steps    []capture.Step
	findings findings
	// reportErr is the first error in writing the report. The checks continue after such an
	// error.
	reportErr error
}

func newResults(folder string, out io.Writer) (*results, error) {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return nil, err
	}
	report, err := os.Create(filepath.Join(folder, ReportFile))
	if err != nil {
		return nil, err
	}
	r := &results{folder: folder, out: out, report: report}
	if name, err := os.Hostname(); err == nil {
		r.redactor.hideHost(name)
	}
	// Saving now detects an unusable output folder early, and replaces an earlier run's
	// capture.
	if _, err := r.save(); err != nil {
		return nil, errors.Join(err, report.Close())
	}
	r.print("```")
	return r, nil
}

func (r *results) print(text string) {
	text = r.redactor.redact(strings.TrimRight(text, "\n")) + "\n"
	_, err := r.report.WriteString(text)
	r.reportErr = cmp.Or(r.reportErr, err)
	_, _ = io.WriteString(r.out, text)
}

func (r *results) save() ([]capture.Cut, error) {
	steps, err := json.MarshalIndent(r.steps, "", "  ")
	if err != nil {
		return nil, err
	}
	r.archive.Add(capture.StepsEntry, steps)
	return r.archive.Save(filepath.Join(r.folder, CaptureFile))
}

// supervise runs a phase, and records claim as a failed step if the phase ends with an error
// or is stuck. It reports whether the phase got as far as sending a message.
func (r *results) supervise(ctx context.Context, claim string, j job, launch launcher) (began bool) {
	start := time.Now()
	reader, writer := io.Pipe()
	go func() {
		encoded, err := json.Marshal(j)
		if err == nil {
			err = launch(ctx, []string{"-" + PhaseFlag, string(encoded)}, writer)
		}
		writer.CloseWithError(err)
	}()
	defer context.AfterFunc(ctx, func() {
		time.Sleep(stopGrace)
		writer.CloseWithError(errors.New("the phase is stuck, so it was abandoned and may still be running"))
	})()

	// text collects the lines that are not messages. The child prints such lines if it
	// crashes or cannot build its sandbox.
	var text []byte
	for lines := bufio.NewReader(reader); ; {
		line, err := lines.ReadBytes('\n')
		var m message
		if json.Unmarshal(line, &m) == nil {
			began = true
			r.receive(m)
		} else {
			text = append(text, line...)
		}
		if errors.Is(err, io.EOF) {
			return began
		}
		if err != nil {
			r.record(capture.Step{Claim: claim, Verdict: capture.Fail, Detail: string(text) + err.Error(), Duration: time.Since(start)}, nil)
			return began
		}
	}
}

func (r *results) receive(m message) {
	switch {
	case m.Entry != nil:
		r.archive.Add(m.Entry.Name, m.Entry.Content)
		if m.Entry.Name == capture.QueryTextEntry {
			r.redactor.hideSerials(string(m.Entry.Content))
		}
	case m.Step != nil:
		r.record(*m.Step, m.Output)
	case m.Findings != nil:
		r.findings = *m.Findings
	default:
		r.print(m.Note)
	}
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

func (r *results) record(s capture.Step, output []byte) {
	if len(output) > 0 {
		s.Output = fmt.Sprintf("steps/%02d-%s.txt", len(r.steps)+1, notInNames.ReplaceAllString(strings.ToLower(s.Claim), "-"))
		r.archive.Add(s.Output, output)
	}
	r.steps = append(r.steps, s)
	if _, err := r.save(); err != nil {
		r.print("The capture cannot be saved: " + err.Error())
	}

	lines := strings.FieldsFunc(s.Detail, func(c rune) bool { return c == '\n' })
	if len(lines) > maxDetailLines {
		lines = append(lines[:maxDetailLines:maxDetailLines], fmt.Sprintf("(%d more lines are in the capture)", len(lines)-maxDetailLines))
	}
	r.print(strings.Join(append([]string{string(s.Verdict) + " " + s.Claim}, lines...), "\n     "))
}

func (r *results) count(verdict capture.Verdict) (count int) {
	for _, s := range r.steps {
		if s.Verdict == verdict {
			count++
		}
	}
	return count
}

func (r *results) summary() string {
	text := fmt.Sprintf("%d passed, %d failed, %d skipped.", r.count(capture.Pass), r.count(capture.Fail), r.count(capture.Skip))
	if r.findings.Simulated {
		text += " The GPUs were SIMULATED, so this says nothing about real hardware."
	}
	return text
}

func (r *results) close(conclusion string) error {
	cuts, err := r.save()
	for _, cut := range cuts {
		r.print(fmt.Sprintf("The capture keeps %d of the %d bytes of %s.", cut.Kept, cut.Size, cut.Name))
	}
	r.print("\n" + conclusion + "\n```")
	return errors.Join(err, r.reportErr, r.report.Close())
}
