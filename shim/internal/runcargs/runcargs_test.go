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

func TestADoubtfulCommandLineIsRefusedWithItsLog(t *testing.T) {
	for _, c := range []struct{ name, line, complaint string }{
		{"a global flag is unknown", "--new x create c", `unknown flag "--new"`},
		{"a flag of create is unknown", "create --config other.json c", `unknown flag "--config"`},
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
