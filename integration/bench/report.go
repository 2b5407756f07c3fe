package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
	"time"
)

type samples []float64

func (s *samples) addTime(d time.Duration) {
	*s = append(*s, d.Seconds()*1000)
}

// time runs work and adds its duration, in milliseconds.
func (s *samples) time(work func() error) error {
	elapsed, err := timed(work)
	s.addTime(elapsed)
	return err
}

// quantile uses the nearest-rank method, so its result is one of the samples.
func (s samples) quantile(q float64) float64 {
	return slices.Sorted(slices.Values(s))[int(math.Ceil(q*float64(len(s))))-1]
}

// versus gives the median, the p90 in brackets, and the ratio of the medians.
func (s samples) versus(baseline samples) string {
	digits := 0
	if s.quantile(0.5) < 100 {
		digits = 1
	}
	return fmt.Sprintf("%.*f (%.*f) **%.2f**", digits, s.quantile(0.5), digits, s.quantile(0.9), s.quantile(0.5)/baseline.quantile(0.5))
}

const gpuCostTitle = "What a GPU adds to this shim's own start"

// over gives the difference of the medians, in milliseconds and as a share of the baseline.
func (s samples) over(baseline samples) string {
	added := s.quantile(0.5) - baseline.quantile(0.5)
	return fmt.Sprintf("%.1f ms, **%.0f%%**", added, 100*added/baseline.quantile(0.5))
}

func header(cells ...string) {
	fmt.Println()
	row(cells...)
	fmt.Println(strings.Repeat("|---", len(cells)) + "|")
}

func row(cells ...string) {
	fmt.Println("| " + strings.Join(cells, " | ") + " |")
}

type bar struct {
	label   string
	samples samples
	ours    bool
}

func drawChart(title string, bars []bar) string {
	const width, left, right, top, pitch, thickness = 760, 290, 50, 44, 30, 18
	var longest float64
	for _, b := range bars {
		longest = max(longest, b.samples.quantile(0.9))
	}
	scale := (width - left - right) / longest

	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">`+"\n", width, top+pitch*len(bars)+6)
	fmt.Fprintf(&svg, `<rect width="100%%" height="100%%" fill="white"/><text x="12" y="24" font-weight="bold">%s</text>`+"\n", html.EscapeString(title))
	for i, b := range bars {
		y, median, p90, colour := top+i*pitch, b.samples.quantile(0.5), b.samples.quantile(0.9), "#9aa0a6"
		if b.ours {
			colour = "#1a73e8"
		}
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, left-8, y+14, html.EscapeString(b.label))
		fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%.1f" height="%d" fill="%s"/>`, left, y, median*scale, thickness, colour)
		fmt.Fprintf(&svg, `<path d="M%.1f %dH%.1fm0 -4v8" stroke="black" fill="none"/>`, left+median*scale, y+thickness/2, left+p90*scale)
		fmt.Fprintf(&svg, `<text x="%.1f" y="%d">%.0f</text>`+"\n", left+p90*scale+6, y+14, median)
	}
	return svg.String() + "</svg>\n"
}
