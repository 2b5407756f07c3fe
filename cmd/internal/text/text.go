// Package text escapes text that images and pods can choose, so that printing it cannot
// send control sequences to a terminal.
package text

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
)

// Printable replaces control characters, and characters that reorder text, with escapes.
func Printable(text string) string {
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

// PrintableJSON is Printable for encoded JSON, in which encoding/json has escaped only the
// ASCII control characters. The result decodes to the same values.
func PrintableJSON(document []byte) []byte {
	var safe []byte
	for _, r := range string(document) {
		if r == '\n' || unicode.IsPrint(r) {
			safe = append(safe, string(r)...)
			continue
		}
		for _, unit := range utf16.Encode([]rune{r}) {
			safe = fmt.Appendf(safe, `\u%04x`, unit)
		}
	}
	return safe
}
