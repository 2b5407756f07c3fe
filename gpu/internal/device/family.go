package device

import (
	"cmp"
	"strings"
)

// Family names the GPU's architecture, such as "ada-lovelace". It returns "" for an unknown one.
func (g GPU) Family() string {
	major, _, _ := strings.Cut(g.Arch, ".")
	exceptions := map[string]string{"7.5": "turing", "8.9": "ada-lovelace"}
	byMajor := map[string]string{
		"3": "kepler", "5": "maxwell", "6": "pascal", "7": "volta", "8": "ampere", "9": "hopper",
		"10": "blackwell", "11": "blackwell", "12": "blackwell", "13": "rubin",
	}
	return cmp.Or(exceptions[g.Arch], byMajor[major])
}
