package runcargs

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyACommandThatMakesAContainerHasABundle(t *testing.T) {
	for line, expected := range map[string]Call{
		"--root /r --log /l --log-format=json --systemd-cgroup create --bundle /b --pid-file /p --no-pivot c": {Log: "/l", LogFormat: "json", Verb: "create", ID: "c", Bundle: "/b"},
		"run -d c":                           {Verb: "run", ID: "c", Bundle: "."},
		"-debug create c -b=/b":              {Verb: "create", ID: "c", Bundle: "/b"},
		"--root create run -bundle run -- c": {Verb: "run", ID: "c", Bundle: "run"},
		"restore --image-path /i -b /b c":    {Verb: "restore", ID: "c", Bundle: "/b"},
		"--log /l exec --new-flag c run":     {Log: "/l"},
		"delete create":                      {},
		"--new-flag state c":                 {},
		"create --help":                      {},
		"--help create":                      {},
		"":                                   {},
	} {
		call, err := Parse(strings.Fields(line))
		require.NoError(t, err, line)
		require.Equal(t, expected, call, line)
	}
}

func TestADoubtfulCommandLineIsRefusedWithItsLog(t *testing.T) {
	for _, line := range []string{"--new x create c", "create --config other.json c", "create", "create a b", "run c --bundle"} {
		call, err := Parse(strings.Fields("--log /l " + line))
		require.Error(t, err, line)
		require.Equal(t, Call{Log: "/l"}, call, line)
	}
}
