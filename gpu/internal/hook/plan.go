// Package hook is the prestart hook. It does what an OCI spec cannot say: it
// links the driver into the places where programs look, and enters it in the
// image's linker cache.
//
// runc runs it as root in the host's namespaces, after the container's mounts
// and before pivot_root. The image is untrusted: nothing in it is run or
// loaded, and all access goes through package rootfs.
package hook

import (
	"errors"
	"flag"
	"io"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/driver"
)

// Verb is the first argument that makes the shim binary act as the hook.
const Verb = "nvidia-prestart"

const timeoutSeconds = 60

// Plan is all that the hook needs to know, and travels as its arguments. A
// running shim calls whichever binary is installed, so later releases must
// keep accepting these flags.
type Plan struct {
	// Rootfs is the absolute path of the container's root on the host.
	Rootfs string
	// Log is a file or fifo for warnings. runc drops the output of a hook that
	// succeeds.
	Log           string
	DriverVersion string
	// Files have no Source.
	Files []driver.File
	// MakeAliases is set if the driver folder is a tmpfs of mounted files, which
	// lacks the links that a view has.
	MakeAliases bool
}

// Hook returns the spec entry that has program carry out the plan.
func (p Plan) Hook(program string) specs.Hook {
	args := []string{program, Verb, "-rootfs=" + p.Rootfs, "-log=" + p.Log, "-driver-version=" + p.DriverVersion}
	if p.MakeAliases {
		args = append(args, "-make-aliases")
	}
	for _, f := range p.Files {
		// No file name holds a slash.
		args = append(args, "-"+string(f.Kind)+"="+strings.Join(append([]string{f.Name}, f.Aliases...), "/"))
	}
	return specs.Hook{
		Path: program,
		Args: args,
		// With no environment of its own, a hook would inherit one.
		Env:     []string{"PATH=/nonexistent"},
		Timeout: new(timeoutSeconds),
	}
}

// IsOurs reports whether a spec entry came from Plan.Hook.
func IsOurs(h specs.Hook) bool {
	return len(h.Args) > 1 && h.Args[1] == Verb
}

// parsePlan reads the arguments after Verb.
func parsePlan(args []string) (Plan, error) {
	var p Plan
	flags := flag.NewFlagSet(Verb, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&p.Rootfs, "rootfs", "", "")
	flags.StringVar(&p.Log, "log", "", "")
	flags.StringVar(&p.DriverVersion, "driver-version", "", "")
	flags.BoolVar(&p.MakeAliases, "make-aliases", false, "")
	for _, kind := range driver.Kinds() {
		flags.Func(string(kind), "", func(value string) error {
			names := strings.Split(value, "/")
			p.Files = append(p.Files, driver.File{Kind: kind, Name: names[0], Aliases: names[1:]})
			return nil
		})
	}
	if err := flags.Parse(args); err != nil {
		return Plan{}, err
	}
	if p.Rootfs == "" || p.DriverVersion == "" || flags.NArg() > 0 {
		return Plan{}, errors.New("expected -rootfs, -driver-version and the driver's files")
	}
	return p, nil
}
