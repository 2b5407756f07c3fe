package shim

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/log"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

func TestDeleteRemovesTheContainerWhateverItsRecordHolds(t *testing.T) {
	const (
		defaultRoot = "/run/containerd/runc/ns"
		runtime     = `"runtime":{"binary":"runc","root":"/other/ns"}`
	)
	for _, c := range []struct {
		name string
		// files are in the bundle.
		files map[string]string
		// root is where runc is told to delete the container. It is empty if runc must not run.
		root    string
		status  uint32
		warning string
	}{
		{"a record names the root", map[string]string{"task.json": `{"format":1,` + runtime + `}`}, "/other/ns", 137, ""},
		{"a deleted container needs no runc", map[string]string{"task.json": `{"format":1,` + runtime + `,"exit":{"status":3},"deleted":true}`}, "", 3, ""},
		{"the stock shim's files name the root", map[string]string{"runtime": "", "options.json": `{"root":"/other"}`}, "/other/ns", 137, ""},
		{"a container that runc never made needs no record", nil, defaultRoot, 137, ""},
		{"a missing record means the defaults", map[string]string{"init.pid": "7"}, defaultRoot, 137, "task.json: no such file"},
		{"an empty record means the defaults", map[string]string{"task.json": ""}, defaultRoot, 137, "unexpected end of JSON"},
		{"half a record means the defaults", map[string]string{"task.json": `{"format":1,"deleted":true,"runt`}, defaultRoot, 137, "unexpected end of JSON"},
		{"a record without a runtime means the defaults", map[string]string{"task.json": `{"format":1}`}, defaultRoot, 137, "names no OCI runtime"},
		{"an unknown format means the defaults", map[string]string{"task.json": `{"format":2,"deleted":true}`}, defaultRoot, 137, "has format 2"},
		{"damaged files of the stock shim mean the defaults", map[string]string{"runtime": "", "options.json": "{"}, defaultRoot, 137, "options.json"},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir, programs := t.TempDir(), t.TempDir()
			for name, content := range c.files {
				require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
			}
			require.NoError(t, os.WriteFile(programs+"/runc", []byte("#!/bin/sh\necho \"$*\" >\"$0.args\"\n"), 0o700))
			t.Setenv("PATH", programs)
			var stdout, warnings bytes.Buffer
			log.L.Logger.SetOutput(&warnings)
			defer log.L.Logger.SetOutput(os.Stderr)

			require.NoError(t, cleanUp(invocation{namespace: "ns", id: "c", bundle: dir}, &stdout))

			var response taskapi.DeleteResponse
			require.NoError(t, proto.Unmarshal(stdout.Bytes(), &response))
			require.Equal(t, c.status, response.GetExitStatus())
			args, _ := os.ReadFile(programs + "/runc.args")
			if c.root == "" {
				require.Empty(t, args)
			} else {
				require.Regexp(t, "^--root "+c.root+" .* delete --force c\n$", string(args))
			}
			require.Contains(t, warnings.String(), c.warning)
			require.Equal(t, c.warning != "", strings.Contains(warnings.String(), "default OCI runtime"))
		})
	}
}
