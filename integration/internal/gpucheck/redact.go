package gpucheck

import (
	"regexp"
	"strings"
)

var (
	// A full UUID identifies a GPU just as a serial number does. The UUID's first group of
	// digits is enough to tell the GPUs of one report apart.
	uuidPattern = regexp.MustCompile(`\b((?:GPU|MIG)-[0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}`)
	// serialPattern matches the lines of `nvidia-smi -q` that identify hardware.
	serialPattern = regexp.MustCompile(`((?:Serial Number|PDI|GUID) *: *)(\w{6,})`)
)

// redactor removes from a report the text that identifies the machine.
type redactor struct {
	secrets []*regexp.Regexp
}

func (r *redactor) hide(word string) {
	if word != "" {
		r.secrets = append(r.secrets, regexp.MustCompile(`\b`+regexp.QuoteMeta(word)+`\b`))
	}
}

func (r *redactor) hideHost(name string) {
	short, _, _ := strings.Cut(name, ".")
	r.hide(name)
	r.hide(short)
}

// hideSerials makes redact hide the serial numbers in query, which is the output of
// `nvidia-smi -q`.
func (r *redactor) hideSerials(query string) {
	for _, match := range serialPattern.FindAllStringSubmatch(query, -1) {
		r.hide(match[2])
	}
}

func (r *redactor) redact(text string) string {
	const hidden = "[hidden]"
	for _, secret := range r.secrets {
		text = secret.ReplaceAllLiteralString(text, hidden)
	}
	return uuidPattern.ReplaceAllString(serialPattern.ReplaceAllString(text, "${1}"+hidden), "${1}-"+hidden)
}
