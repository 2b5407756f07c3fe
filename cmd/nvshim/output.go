package main

import (
	"encoding/json"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"nvshim/cmd/internal/doctor"
	"nvshim/cmd/internal/text"
	"nvshim/gpu"
)

const unknown = "unknown"

// table collects rows of cells. The columns of consecutive rows are aligned.
type table struct {
	lines strings.Builder
}

// row adds a row. It escapes each cell, because much of the text comes from images and pods,
// which are untrusted.
func (t *table) row(cells ...string) {
	for i, cell := range cells {
		if i > 0 {
			t.lines.WriteByte('\t')
		}
		t.lines.WriteString(text.Printable(cell))
	}
	t.lines.WriteByte('\n')
}

func (t *table) print(out io.Writer) error {
	writer := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(writer, t.lines.String()); err != nil {
		return err
	}
	return writer.Flush()
}

// report is what a command can print for scripts.
type report interface {
	gpu.Explanation | listing | holders | doctor.Report | outcome | outages
}

func addJSONFlag(cmd *cobra.Command) {
	cmd.Flags().Bool("json", false, "print JSON, for scripts")
}

// show prints the report as JSON if the command has --json set, and otherwise as a table.
func show[R report](cmd *cobra.Command, r R, tabulate func(*table, R)) error {
	asJSON, _ := cmd.Flags().GetBool("json")
	if asJSON {
		encoded, err := json.MarshalIndent(r, "", "  ")
		if err == nil {
			_, err = cmd.OutOrStdout().Write(text.PrintableJSON(append(encoded, '\n')))
		}
		return err
	}
	var t table
	tabulate(&t, r)
	return t.print(cmd.OutOrStdout())
}
