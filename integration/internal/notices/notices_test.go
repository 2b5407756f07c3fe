package notices

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/shell"
)

func TestAPackageGetsTheNoticesOfItsOwnFoldersOnly(t *testing.T) {
	for _, c := range []struct {
		name        string
		files, want []string
	}{
		{"the module's licence and notice apply", []string{"LICENSE", "NOTICE.md", "README.md"}, []string{"LICENSE", "NOTICE.md"}},
		{"a licence on the way to the package applies", []string{"COPYING", "a/LICENCE.txt"}, []string{"COPYING", "a/LICENCE.txt"}},
		{"the licence of a package that is not linked does not apply", []string{"LICENSE", "other/LICENSE"}, []string{"LICENSE"}},
		{"the licence of the documentation does not apply", []string{"LICENSE", "LICENSE.docs"}, []string{"LICENSE"}},
		{"a module without files is refused", nil, nil},
		{"a notice alone is refused", []string{"NOTICE", "PATENTS"}, nil},
		{"source code named like a licence is refused", []string{"license.go", "licenses/list"}, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			module := &goModule{Path: "example.com/m", Version: "v1.0.0", Dir: t.TempDir()}
			require.NoError(t, os.MkdirAll(module.Dir+"/a/b", 0o755))
			for _, file := range c.files {
				require.NoError(t, shell.WriteFile(filepath.Join(module.Dir, file), "text", 0o644))
			}
			found := components{}
			err := found.addPackage(goPackage{Dir: module.Dir + "/a/b", Module: module})
			if c.want == nil {
				require.ErrorContains(t, err, "example.com/m v1.0.0 has no licence file")
				return
			}
			require.NoError(t, err)
			require.Equal(t, c.want, slices.Sorted(maps.Keys(found[module.Path].Files)))
		})
	}
}

func TestARepeatedTextIsPrintedOnceAndReferredTo(t *testing.T) {
	text := string(Text([]Component{
		{Name: "first", Files: map[string]string{"LICENSE": "shared terms\n"}},
		{Name: "second", Files: map[string]string{"COPYING": "shared terms", "NOTICE": "own notice"}},
	}))
	require.Equal(t, 1, strings.Count(text, "shared terms"))
	require.Regexp(t, `(?s)second.*COPYING.*same as that of LICENSE in first.*NOTICE.*own notice`, text)
}
