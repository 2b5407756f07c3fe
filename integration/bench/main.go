// Command bench measures this shim beside the stock shim and NVIDIA's toolkit, on
// the simulated host. It prints Markdown tables and judges nothing.
package main

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"syscall"

	"github.com/moby/sys/atomicwriter"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
)

// chartMark parts the tables from the chart, which the sandbox cannot write itself.
const chartMark = "\f"

func main() {
	sandbox.Init()
	var programs node.Programs
	programs.RegisterFlags()
	toolkit := flag.String("toolkit", "", "folder with NVIDIA's nvidia-container-runtime, nvidia-ctk and nvidia-cdi-hook")
	chart := flag.String("chart", "", "the SVG file to draw the start times in, after a run of everything")
	rounds := flag.Int("rounds", 40, "samples of each figure")
	only := flag.String("only", "", "a regexp that picks among start, variants, burst, io and memory")
	flag.Parse()

	picked, err := regexp.Compile(*only)
	switch {
	case err != nil:
	case sandbox.Inside():
		err = measure(programs, *toolkit, max(*rounds, 3), picked)
	case *only != "":
		err = enterSandbox(programs, *toolkit, "")
	default:
		err = enterSandbox(programs, *toolkit, *chart)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func enterSandbox(programs node.Programs, toolkit, chart string) error {
	folders, err := programs.Folders()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	output := splitter{before: os.Stdout}
	if err := sandbox.Run(ctx, sandbox.Config{Shared: append(folders, toolkit)}, os.Args[1:], &output); err != nil || chart == "" {
		return err
	}
	return atomicwriter.WriteFile(chart, output.after.Bytes(), 0o644)
}

// splitter passes on what precedes chartMark, and keeps the rest.
type splitter struct {
	before io.Writer
	after  bytes.Buffer
}

func (s *splitter) Write(p []byte) (int, error) {
	if s.before == nil {
		return s.after.Write(p)
	}
	head, tail, found := bytes.Cut(p, []byte(chartMark))
	_, err := s.before.Write(head)
	if found {
		s.before = nil
		s.after.Write(tail)
	}
	return len(p), err
}

func measure(programs node.Programs, toolkit string, rounds int, picked *regexp.Regexp) error {
	h, err := setUp(programs, toolkit, rounds)
	if err != nil {
		return err
	}
	for _, part := range []struct {
		name string
		run  func() error
	}{{"start", h.startAndStop}, {"variants", h.variants}, {"burst", h.burst}, {"io", h.execAndPipe}, {"memory", h.memory}} {
		if !picked.MatchString(part.name) {
			continue
		}
		if err := part.run(); err != nil {
			return fmt.Errorf("%s: %w", part.name, err)
		}
	}
	fmt.Print(chartMark, h.chart)
	return nil
}
