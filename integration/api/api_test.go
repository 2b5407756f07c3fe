package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheReleasedAPIStillWorks(t *testing.T) {
	const root = "../.."
	// go test reuses a result unless a file that the test itself looked at has
	// changed, and the sources are read by a child process. So list them here.
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != root && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		return err
	})
	require.NoError(t, err)

	release, err := os.ReadFile("testdata/release.txt")
	require.NoError(t, err)
	for _, change := range breakingChanges(t, release, root) {
		// This internal type appears only as a parameter. A program can pass a constant for it,
		// but can neither name the type nor get a value of it, and so cannot call its methods.
		if !strings.HasPrefix(change, "gpu_internal_kernel_Root.") {
			t.Error(change)
		}
	}
}

// example is a module in which PACKAGE stands for the name of an internal package.
var example = map[string]string{
	"go.mod": "module example\n\ngo 1.26\n",
	"gpu/gpu.go": `package gpu
		import "example/internal/PACKAGE"
		const Verb = "hook"
		type Inventory = PACKAGE.Inventory
		func Probe() *Inventory { return nil }`,
	"internal/PACKAGE/types.go": `package PACKAGE
		type Inventory struct { Cards []Card; Facts; secret int }
		type Facts struct { Driver string 'json:"driver"' }
		type Card struct { Minor int; UUID string 'json:"uuid"' }
		func (Card) Status() Status { return Status{} }
		type Status struct { Healthy bool 'json:"healthy"' }
		func Unreachable() {}`,
}

// writeExample writes the example with pairs of old and new text replaced.
func writeExample(t *testing.T, replacements ...string) string {
	t.Helper()
	dir := t.TempDir()
	replacer := strings.NewReplacer(append(replacements, "PACKAGE", "inventory", "'", "`")...)
	for name, content := range example {
		path := filepath.Join(dir, replacer.Replace(name))
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(replacer.Replace(content)), 0o644))
	}
	return dir
}

func TestComparison(t *testing.T) {
	earlier, err := snapshot(writeExample(t))
	require.NoError(t, err)
	for _, test := range []struct {
		name         string
		replacements []string
		want         string // part of a reported change, or empty if there must be none
	}{
		{"an internal type may move and be renamed", []string{"PACKAGE", "device", "[]Card", "[]GPU", "Card struct", "GPU struct", "(Card)", "(GPU)"}, ""},
		{"a field may be added", []string{"Minor int", "Minor, Major int"}, ""},
		{"what users cannot reach may change", []string{"secret int", "", "Unreachable", "Other"}, ""},
		{"a removed function is found", []string{"Probe", "probe"}, "Gpu_Probe: removed"},
		{"a changed constant is found", []string{"hook", "other"}, "Gpu_Verb: value changed"},
		{"a field removed from a moved type is found", []string{"PACKAGE", "device", "Minor int;", ""}, "Card.Minor: removed"},
		{"a removed method of an internal type is found", []string{") Status()", ") status()"}, "Card.Status: removed"},
		{"a field that is no longer embedded is found", []string{"Facts;", "Facts Facts;"}, "Inventory.Driver: removed"},
		{"a changed tag in a moved type is found", []string{"PACKAGE", "device", `"uuid"`, `"id"`}, `Card.UUID: JSON tag changed from "uuid" to "id"`},
		{"a tag that renames an untagged field is found", []string{"Minor int", "Minor int `json:\"minor\"`"}, "Card.Minor: JSON tag changed"},
		{"a changed tag of a promoted field is found", []string{`"driver"`, `"-"`}, "Inventory.Driver: JSON tag changed"},
		{"a changed tag in a method's result is found", []string{`"healthy"`, `"ok"`}, "Status.Healthy: JSON tag changed"},
	} {
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			changes := breakingChanges(t, earlier, writeExample(t, test.replacements...))
			if test.want == "" {
				require.Empty(t, changes)
				return
			}
			require.Contains(t, strings.Join(changes, "\n"), test.want)
		})
	}
}
