// Command bench measures this shim beside the stock shim and NVIDIA's toolkit, on
// the simulated host. It prints Markdown tables. A slow result never makes it fail,
// but a container that has the wrong GPUs does.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/atomicwriter"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
)

// A part is a group of measurements. Each part runs in a sandbox of its own, so
// that it does not depend on which parts ran before it.
type part struct {
	name    string
	measure func(*host) error
	// cgroupV2 hides the machine's cgroup v1, and cri enables containerd's CRI plugin.
	cgroupV2, cri bool
}

// chartPart is the part that draws the chart.
const chartPart = "start"

var parts = []part{
	{name: chartPart, measure: (*host).startAndStop},
	{name: "pods", measure: (*host).pods, cri: true},
	{name: "cgroup2", measure: (*host).onCgroupV2, cgroupV2: true},
	{name: "busy", measure: (*host).busy},
	{name: "variants", measure: (*host).variants},
	{name: "burst", measure: (*host).burst},
	{name: "io", measure: (*host).execAndPipe},
	{name: "memory", measure: (*host).memory},
}

type options struct {
	programs             node.Programs
	toolkit, chart, only string
	rounds               int
	cgroupV2             bool
}

func main() {
	sandbox.Init()
	var names []string
	for _, p := range parts {
		names = append(names, p.name)
	}
	var o options
	o.programs.RegisterFlags()
	flag.StringVar(&o.toolkit, "toolkit", "", "folder with NVIDIA's nvidia-container-runtime, nvidia-ctk and nvidia-cdi-hook")
	flag.StringVar(&o.chart, "chart", "", "SVG file in which the part \""+chartPart+"\" draws its times")
	flag.IntVar(&o.rounds, "rounds", 30, "number of samples for each figure, at least 3; NVIDIA's runtime and CDI get half as many")
	flag.StringVar(&o.only, "only", "", "run only the parts that match this regexp: "+strings.Join(names, ", "))
	flag.BoolVar(&o.cgroupV2, "cgroup2", false, "run every selected part on cgroup v2")
	flag.Parse()

	run := runParts
	if sandbox.Inside() {
		run = measurePart
	}
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// selectParts checks the command line, and returns the parts that it asks for.
func (o options) selectParts() ([]part, error) {
	pattern, err := regexp.Compile(o.only)
	if err != nil {
		return nil, fmt.Errorf("-only: %w", err)
	}
	selected := slices.DeleteFunc(slices.Clone(parts), func(p part) bool { return !pattern.MatchString(p.name) })
	switch {
	case flag.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q: select parts with -only", flag.Arg(0))
	case len(selected) == 0:
		return nil, fmt.Errorf("-only %s matches no part: see -help for their names", o.only)
	case o.chart != "" && !pattern.MatchString(chartPart):
		return nil, fmt.Errorf("-chart needs the part %q: add it to -only", chartPart)
	case o.rounds < 3:
		return nil, errors.New("-rounds must be at least 3")
	case !filepath.IsAbs(o.toolkit):
		return nil, errors.New("-toolkit must name the folder with NVIDIA's programs: use make bench")
	}
	return selected, nil
}

// runParts runs this program again for each selected part, inside a new sandbox.
func runParts(o options) error {
	selected, err := o.selectParts()
	if err != nil {
		return err
	}
	folders, err := o.programs.Folders()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	var chart bytes.Buffer
	for _, p := range selected {
		fmt.Printf("## %s\n\n", p.name)
		config := sandbox.Config{Shared: append(folders, o.toolkit), CgroupV2: p.cgroupV2 || o.cgroupV2}
		args := slices.Concat(os.Args[1:], []string{"-only", p.name})
		elapsed, err := timed(func() error { return sandbox.Run(ctx, config, args, &splitter{current: os.Stdout, rest: &chart}) })
		if err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
		fmt.Printf("\nThis part took %s.\n\n", elapsed.Round(time.Second))
	}
	if o.chart == "" {
		return nil
	}
	return atomicwriter.WriteFile(o.chart, chart.Bytes(), 0o644)
}

// measurePart runs inside the sandbox, where -only is the name of one part.
func measurePart(o options) error {
	p := parts[slices.IndexFunc(parts, func(p part) bool { return p.name == o.only })]
	config := node.WithoutCRI
	if p.cri {
		config = criConfig
	}
	h, err := setUp(o, config)
	if err != nil {
		return err
	}
	return p.measure(h)
}

// chartMark separates the tables from the chart in a sandbox's output. The chart
// has to leave that way, because a sandbox cannot write to the machine's files.
const chartMark = "\f"

// A splitter writes to current until it sees chartMark, and to rest afterwards.
type splitter struct {
	current, rest io.Writer
}

func (s *splitter) Write(p []byte) (int, error) {
	head, tail, found := bytes.Cut(p, []byte(chartMark))
	_, err := s.current.Write(head)
	if found && err == nil {
		s.current = s.rest
		_, err = s.current.Write(tail)
	}
	return len(p), err
}
