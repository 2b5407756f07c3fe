package main

import (
	"encoding/json"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"

	"nvshim/gpu"
)

const unknown = "unknown"

// table collects lines of cells. Neighbouring lines of several cells are aligned.
type table struct {
	text strings.Builder
}

// row escapes each cell, since images and pods choose much of what is shown.
func (t *table) row(cells ...string) {
	for i, cell := range cells {
		if i > 0 {
			t.text.WriteByte('\t')
		}
		t.text.WriteString(printable(cell))
	}
	t.text.WriteByte('\n')
}

func (t *table) print(out io.Writer) error {
	writer := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(writer, t.text.String()); err != nil {
		return err
	}
	return writer.Flush()
}

// printable keeps text from steering the terminal.
func printable(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

// report is what a command can print for scripts.
type report interface {
	gpu.Explanation | listing
}

func addJSONFlag(cmd *cobra.Command) {
	cmd.Flags().Bool("json", false, "print JSON, for scripts")
}

// show prints the report as the command's --json flag asks.
func show[R report](cmd *cobra.Command, r R, tabulate func(*table, R)) error {
	if asJSON, _ := cmd.Flags().GetBool("json"); asJSON {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
	}
	var t table
	tabulate(&t, r)
	return t.print(cmd.OutOrStdout())
}
