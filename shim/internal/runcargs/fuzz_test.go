package runcargs

import (
	"cmp"
	"flag"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// parseLikeRunc is a second reading of a command line, by package flag, on which runc's own
// parser is built. It returns false unless the command makes a container.
func parseLikeRunc(args []string) (Call, bool) {
	var call Call
	newSet := func(known flagSet) *flag.FlagSet {
		set := flag.NewFlagSet("runc", flag.ContinueOnError)
		set.SetOutput(io.Discard)
		for name := range strings.FieldsSeq(known.switches) {
			set.Bool(name, false, "")
		}
		kept := map[string]*string{"log": &call.Log, "log-format": &call.LogFormat, "bundle": &call.Bundle, "b": &call.Bundle}
		for name := range strings.FieldsSeq(known.valued) {
			set.StringVar(cmp.Or(kept[name], new(string)), name, "", "")
		}
		return set
	}
	global := newSet(globalFlags)
	if global.Parse(args) != nil || !slices.Contains([]string{"create", "run", "restore"}, global.Arg(0)) {
		return Call{}, false
	}
	call.Verb = global.Arg(0)
	local := newSet(containerFlags)
	if call.Verb == "restore" {
		local = newSet(restoreFlags)
	}
	if local.Parse(global.Args()[1:]) != nil || local.NArg() == 0 {
		return Call{}, false
	}
	call.ID = local.Arg(0)
	// Flags may follow the id.
	if local.Parse(local.Args()[1:]) != nil || local.NArg() > 0 {
		return Call{}, false
	}
	call.Bundle = cmp.Or(call.Bundle, ".")
	return call, true
}

func FuzzParse(f *testing.F) {
	// A byte beyond ASCII stands for one of these words, which random bytes would seldom spell.
	words := strings.Fields(`create run restore exec c /b - -- -h --help -v -b --bundle -bundle=/c --bundle= -d --detach=false
		--pid-file --image-path --root --log --log=/l --log-format --debug --unknown`)
	f.Add("--root /r --log /l --log-format=json create --bundle /b --no-pivot c")
	f.Add("restore c -b=/b --image-path run")
	f.Add("--log /l exec c run")
	f.Add("create -b -v c")
	f.Add("\x80 \x8b \x85 \x84")
	f.Fuzz(func(t *testing.T, line string) {
		args := strings.Split(line, " ")
		for i, arg := range args {
			if len(arg) == 1 && arg[0] >= 0x80 {
				args[i] = words[int(arg[0]-0x80)%len(words)]
			}
		}
		call, err := Parse(slices.Clone(args))

		// A lone "-" is an id to runc. Refusing it is safe.
		if expected, creates := parseLikeRunc(args); creates && (err == nil || expected.ID != "-") {
			require.NoError(t, err, "runc accepts %q", args)
			require.Equal(t, expected, call, "%q makes a container, and its own bundle must be edited", args)
		}
		if !slices.ContainsFunc(args, makesContainer) {
			require.NoError(t, err, "%q is for runc to judge", args)
		}
		if err != nil || call.Verb == "" {
			require.Equal(t, Call{Log: call.Log, LogFormat: call.LogFormat}, call, "%q must lead to no edit", args)
		} else {
			require.Subset(t, args, []string{call.Verb, call.ID})
		}
	})
}
