package options

import (
	"os"
	"strings"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

func decode(t *testing.T, message proto.Message) (Options, error) {
	t.Helper()
	packed, err := anypb.New(message)
	require.NoError(t, err)
	return Decode(packed)
}

func TestEveryFormDecodesAlike(t *testing.T) {
	// This is the table that `containerd config default` prints, filled in.
	const table = `BinaryName = 'crun'
CriuImagePath = ''
CriuPath = ''
CriuWorkPath = '/work'
IoGid = 2
IoUid = 1
NoNewKeyring = true
NoPivotRoot = true
Root = '/root'
ShimCgroup = '/shims'
SystemdCgroup = true
`
	path := t.TempDir() + "/options.toml"
	require.NoError(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(table, "\n", "\r\n")), 0o600))
	expected := Options{BinaryName: "crun", CriuWorkPath: "/work", IoUID: 1, IoGID: 2, NoNewKeyring: true, NoPivotRoot: true, Root: "/root", ShimCgroup: "/shims", SystemdCgroup: new(true)}
	for _, message := range []proto.Message{
		&runcoptions.Options{BinaryName: "crun", CriuWorkPath: "/work", IoUid: 1, IoGid: 2, NoNewKeyring: true, NoPivotRoot: true, Root: "/root", ShimCgroup: "/shims", SystemdCgroup: true},
		&runtimeoptions.Options{ConfigBody: []byte(table + "TypeUrl = ''\nConfigPath = ''\n")},
		&runtimeoptions.Options{ConfigPath: path},
	} {
		options, err := decode(t, message)
		require.NoError(t, err)
		require.Equal(t, expected, options)
	}

	options, err := Decode(nil)
	require.NoError(t, err)
	require.Zero(t, options)
}

func TestTheOptionsOfContainerd1ClientsDecode(t *testing.T) {
	legacy := &anypb.Any{TypeUrl: "containerd.linux.runc.CreateOptions", Value: []byte("\x08\x01\x3a\x04soft\x40\x01\x4a\x02/s\x50\xa0\x8d\x06\x58\x02\x62\x02/w\x6a\x02/i")}
	options, err := Decode(legacy)
	require.NoError(t, err)
	require.Equal(t, Options{NoPivotRoot: true, NoNewKeyring: true, ShimCgroup: "/s", IoUID: 100000, IoGID: 2, CriuWorkPath: "/w", RestoreFrom: "/i"}, options)

	legacy.Value = legacy.GetValue()[:5]
	_, err = Decode(legacy)
	require.Error(t, err)
}

func TestMistakesAreNamed(t *testing.T) {
	for _, c := range []struct{ name, table, complaint string }{
		{"a misspelled key is unknown", "Root = '/'\nSystemdCgroups = true", `unknown option "SystemdCgroups" in the runtime's options table`},
		{"a value of the wrong type is quoted", "Root = '/'\nSystemdCgroup = 'true'", `bad option "SystemdCgroup = 'true'"`},
		{"the table cannot name a checkpoint", "RestoreFrom = '/i'", `unknown option "RestoreFrom"`},
		{"a value out of range is quoted", "IoUid = -1", `bad option "IoUid = -1"`},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := decode(t, &runtimeoptions.Options{ConfigBody: []byte(c.table)})
			require.ErrorContains(t, err, c.complaint)
		})
	}
	_, err := decode(t, &runcoptions.ProcessDetails{ExecID: "x"})
	require.ErrorContains(t, err, "containerd.runc.v1.ProcessDetails")
}
