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
// parser is built. This runc also has the flags in newer, which Parse does not know. It returns
// false unless the command makes a container.
func parseLikeRunc(args []string, newer flagSet) (Call, bool) {
	var call Call
	newSet := func(known flagSet) *flag.FlagSet {
		set := flag.NewFlagSet("runc", flag.ContinueOnError)
		set.SetOutput(io.Discard)
		for name := range strings.FieldsSeq(known.switches + " " + newer.switches) {
			set.Bool(name, false, "")
		}
		kept := map[string]*string{"log": &call.Log, "log-format": &call.LogFormat, "bundle": &call.Bundle, "b": &call.Bundle}
		for name := range strings.FieldsSeq(known.valued + " " + newer.valued) {
			set.StringVar(cmp.Or(kept[name], new(string)), name, "", "")
		}
		return set
	}
	global := newSet(flagsOf(""))
	if global.Parse(args) != nil || !slices.Contains([]string{"create", "run", "restore"}, global.Arg(0)) {
		return Call{}, false
	}
	call.Verb = global.Arg(0)
	local := newSet(flagsOf(call.Verb))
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
		--pid-file --image-path --root --log --log=/l --log-format --debug --new --newer --new=true update -r`)
	f.Add("--root /r --log /l --log-format=json create --bundle /b --no-pivot c")
	f.Add("restore c -b=/b --image-path run")
	f.Add("--log /l exec c run")
	f.Add("create -b -v c")
	f.Add("--new x create --newer --bundle /b c")
	f.Add("\x80 \x8b \x85 \x84")
	f.Fuzz(func(t *testing.T, line string) {
		args := strings.Split(line, " ")
		for i, arg := range args {
			if len(arg) == 1 && arg[0] >= 0x80 {
				args[i] = words[int(arg[0]-0x80)%len(words)]
			}
		}
		call, err := Parse(slices.Clone(args))

		if expected, creates := parseLikeRunc(args, flagSet{}); creates {
			require.NoError(t, err, "runc accepts %q", args)
			require.Equal(t, expected, call, "%q makes a container, and its own bundle must be edited", args)
		}
		for _, newer := range []flagSet{{switches: "new newer"}, {valued: "new newer"}, {switches: "new", valued: "newer"}, {switches: "newer", valued: "new"}} {
			if expected, creates := parseLikeRunc(args, newer); creates && err == nil {
				require.Equal(t, expected.Bundle, call.Bundle, "%q must be refused, or its own bundle edited", args)
			}
		}
		if !slices.ContainsFunc(args, makesContainer) && !slices.Contains(args, "update") {
			require.NoError(t, err, "%q is for runc to judge", args)
		}
		if err != nil || call.Verb == "" {
			require.Equal(t, Call{Log: call.Log, LogFormat: call.LogFormat}, call, "%q must lead to no edit", args)
		} else {
			require.Subset(t, args, []string{call.Verb, call.ID})
		}
	})
}
