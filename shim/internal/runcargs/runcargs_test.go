package runcargs

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyACommandThatMakesAContainerHasABundle(t *testing.T) {
	for _, c := range []struct {
		name, line string
		expected   Call
	}{
		{
			"containerd's create names its bundle and log",
			"--root /r --log /l --log-format=json --systemd-cgroup create --bundle /b --pid-file /p --no-pivot c",
			Call{Log: "/l", LogFormat: "json", Verb: "create", ID: "c", Bundle: "/b"},
		},
		{"the bundle defaults to the working directory", "run -d c", Call{Verb: "run", ID: "c", Bundle: "."}},
		{"flags may follow the id", "-debug create c -b=/b", Call{Verb: "create", ID: "c", Bundle: "/b"}},
		{"a flag's value is not a command", "--root create run -bundle run -- c", Call{Verb: "run", ID: "c", Bundle: "run"}},
		{"a flag's value does not ask for help", "create --pid-file -h c", Call{Verb: "create", ID: "c", Bundle: "."}},
		{"an id after two dashes does not ask for help", "create -- -h", Call{Verb: "create", ID: "-h", Bundle: "."}},
		{"restore has flags of its own", "restore --image-path /i -b /b c", Call{Verb: "restore", ID: "c", Bundle: "/b"}},
		{"an exec's arguments are not a command", "--log /l exec --new-flag c run", Call{Log: "/l"}},
		{"an id is not a command", "delete create", Call{}},
		{"other commands may have unknown flags", "--new-flag state c", Call{}},
		{"a new switch is passed on", "create --new --bundle /b c", Call{Verb: "create", ID: "c", Bundle: "/b"}},
		{"a new switch may precede the id", "create --bundle /b --new c", Call{Verb: "create", ID: "c", Bundle: "/b"}},
		{"a new flag's value is not the id", "create --new x --bundle /b --newer=y c", Call{Verb: "create", ID: "c", Bundle: "/b"}},
		{"a new global flag's value is not the command", "--new x --log /l create -b /b c", Call{Log: "/l", Verb: "create", ID: "c", Bundle: "/b"}},
		{"a new global switch does not hide the command", "--new create -b /b c", Call{Verb: "create", ID: "c", Bundle: "/b"}},
		{"a new flag's value may look like help", "create --new --help c", Call{Verb: "create", ID: "c", Bundle: "."}},
		{"only a global -v prints the version", "create -v c", Call{Verb: "create", ID: "c", Bundle: "."}},
		{"many new flags take no time", "create -b /b" + strings.Repeat(" --new", 200) + " c", Call{Verb: "create", ID: "c", Bundle: "/b"}},
		{"an update by flags reads no resources", "update --memory 5 --memory-swap -1 c", Call{}},
		{"runc's long flags may have one dash", "update -memory 100 -cpu-period=5 -memory-swap -1 -cpu-share 2 c", Call{}},
		{"so may those of restore", "restore -file-locks -lsm-profile p -bundle /b c", Call{Verb: "restore", ID: "c", Bundle: "/b"}},
		{"so may one that is new", "create -new-buffer=1 c", Call{Verb: "create", ID: "c", Bundle: "."}},
		{"help after the command makes no container", "create c --help", Call{}},
		{"help before the command makes no container", "--help create", Call{}},
		{"an empty line makes no container", "", Call{}},
	} {
		t.Run(c.name, func(t *testing.T) {
			call, err := Parse(strings.Fields(c.line))
			require.NoError(t, err)
			require.Equal(t, c.expected, call)
		})
	}
}

func TestAnUpdateCanBeMadeToReadStdin(t *testing.T) {
	for _, c := range []struct{ name, line, resources, changed string }{
		{"containerd's update does already", "--root /r update --resources=- c", "-", "--root /r update --resources=- c"},
		{"Podman's names a file", "update --resources=/r c", "/r", "update --resources=- c"},
		{"the file may be an argument of its own", "update --memory 5 -r r c", "r", "update --memory 5 -r - c"},
		{"the last file counts", "update -r a c -r b", "b", "update -r a c -r -"},
	} {
		t.Run(c.name, func(t *testing.T) {
			args := strings.Fields(c.line)
			call, err := Parse(args)
			require.NoError(t, err)
			require.Empty(t, call.Bundle)
			require.Equal(t, c.resources, call.Resources)
			require.Equal(t, strings.Fields(c.changed), call.WithResourcesOnStdin(args))
		})
	}
}

func TestADoubtfulCommandLineIsRefusedWithItsLog(t *testing.T) {
	for _, c := range []struct{ name, line, complaint string }{
		{"a new flag may or may not swallow the bundle", "create --new --bundle=/b c", `cannot tell whether the unknown flag "--new" takes a value`},
		{"a new flag may or may not swallow the resources", "update -r a --new -r=b c", "cannot tell whether"},
		{"crun would read another spec", "create --config other.json c", `"--config" may name a file that would not be checked`},
		{"crun would read another spec in one of two readings", "create --new -f=other.json c", `"-f=other.json" may name`},
		{"crun would complete the flag to --bundle", "create --bun=/b c", `"--bun=/b" may name`},
		{"crun would find -b among short flags", "run -db/b c", `"-db/b" may name`},
		{"crun would complete the flag to --resources", "update --res=/r c", "write --resources in full"},
		{"crun would read the file that is joined to -r", "update -rlimits.json c", "write --resources in full"},
		{"no reading of a new flag is complete", "--new x create a b", "takes one container id"},
		{"there is no id", "create", "takes one container id"},
		{"there are two ids", "create a b", "takes one container id"},
		{"a value is missing", "run c --bundle", "--bundle needs a value"},
	} {
		t.Run(c.name, func(t *testing.T) {
			call, err := Parse(strings.Fields("--log /l " + c.line))
			require.ErrorContains(t, err, c.complaint)
			require.Equal(t, Call{Log: "/l"}, call)
		})
	}
}
