package install

import (
	"io/fs"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/internal/problem"
)

func mustRead(t *testing.T, path string) *string {
	t.Helper()
	content, err := readFile(path)
	require.NoError(t, err)
	return content
}

func modeOf(t *testing.T, path string) fs.FileMode {
	t.Helper()
	info, err := os.Lstat(path)
	require.NoError(t, err)
	return info.Mode()
}

// newChangeSet returns changes that give config.toml the content, with the state that is
// stored in the working directory.
func newChangeSet(t *testing.T, content *string) *ChangeSet {
	t.Helper()
	stored, err := loadState("state.json")
	require.NoError(t, err)
	s := &ChangeSet{state: stored}
	s.change("config.toml", mustRead(t, "config.toml"), content)
	return s
}

func TestApplyGivesAFileItsNewContent(t *testing.T) {
	for _, c := range []struct {
		name, action  string
		before, after *string
	}{
		{"a missing file is created", "create", nil, new("new\n")},
		{"an empty file is not a missing one", "create", nil, new("")},
		{"a file is edited", "edit", new("old\n"), new("new\n")},
		{"a file is removed", "remove", new("old\n"), nil},
		{"the same content needs no change", "", new("old\n"), new("old\n")},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			if c.before != nil {
				require.NoError(t, os.WriteFile("config.toml", []byte(*c.before), 0o600))
			}
			s := newChangeSet(t, c.after)
			var actions string
			for _, change := range s.Changes {
				actions += change.Action
			}
			require.Equal(t, c.action, actions)
			require.NoError(t, s.Apply())
			require.Equal(t, c.after, mustRead(t, "config.toml"))
		})
	}
}

func TestApplyFollowsALinkAndKeepsTheMode(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("managed.toml", []byte("old"), 0o600))
	require.NoError(t, os.Chmod("managed.toml", 0o640))
	require.NoError(t, os.Symlink("managed.toml", "config.toml"))
	require.NoError(t, newChangeSet(t, new("new")).Apply())
	require.Equal(t, new("new"), mustRead(t, "managed.toml"))
	require.Equal(t, fs.FileMode(0o640), modeOf(t, "managed.toml"))
	require.Equal(t, fs.ModeSymlink, modeOf(t, "config.toml").Type())
	entries, err := os.ReadDir(".")
	require.NoError(t, err)
	require.Len(t, entries, 2, "a temporary file was left")
}

func TestAFailedRunKeepsWhatIsNeededToUndoIt(t *testing.T) {
	t.Chdir(t.TempDir())
	failToApply := func(s *ChangeSet, theirs string) {
		require.NoError(t, os.WriteFile("config.toml", []byte(theirs), 0o600))
		require.ErrorContains(t, s.Apply(), "another program has just changed it")
		require.Equal(t, &theirs, mustRead(t, "config.toml"))
		require.Contains(t, orEmpty(mustRead(t, "state.json")), "the original")
	}
	require.NoError(t, os.WriteFile("config.toml", []byte("the original"), 0o600))
	installing := newChangeSet(t, new("installed"))
	installing.state.add(editedFile{Path: "config.toml", Config: "config.toml", Original: new("the original"), Installed: "installed"})
	failToApply(installing, "another program's edit")
	require.Equal(t, fs.FileMode(0o600), modeOf(t, "state.json"), "the copy of the config may hold passwords")

	uninstalling := func() *ChangeSet {
		s := newChangeSet(t, new("the original"))
		s.isUninstall = true
		s.state.forget("config.toml")
		return s
	}
	failToApply(uninstalling(), "its second edit")
	require.NoError(t, uninstalling().Apply())
	require.NoFileExists(t, "state.json")
}

func TestTheStoredOriginalIsUsedOnlyForAnUnchangedFile(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("state.json", []byte(`{"format": 1, "files": [
		{"path": "/edited", "config": "/edited", "original": "a = 1", "installed": "installed"},
		{"path": "/created", "config": "/edited", "original": null, "installed": "installed"}]}`), 0o600))
	stored, err := loadState("state.json")
	require.NoError(t, err)
	for _, c := range []struct {
		name, path        string
		current, unedited *string
	}{
		{"an unchanged file gets its exact bytes back", "/edited", new("installed"), new("a = 1")},
		{"a file that install created is removed", "/created", new("installed"), nil},
		{"a changed file loses only our block", "/edited", new(expand("a = 2\n" + handlerBlock)), new("a = 2\n")},
		{"a file that the state does not list loses only our block", "/other", new(expand("a = 2\n" + handlerBlock)), new("a = 2\n")},
		{"a file that was removed stays removed", "/edited", nil, nil},
	} {
		t.Run(c.name, func(t *testing.T) { require.Equal(t, c.unedited, stored.unedited(c.path, c.current)) })
	}
}

func TestAnUnusableStateIsRefusedWithARemedy(t *testing.T) {
	for _, c := range []struct{ name, content string }{{"it is cut short", `{"format": 1`}, {"its format is newer", `{"format": 2}`}} {
		t.Run(c.name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			require.NoError(t, os.WriteFile("state.json", []byte(c.content), 0o600))
			_, err := loadState("state.json")
			require.ErrorContains(t, err, "state.json is damaged or from a newer release")
			require.Contains(t, problem.Of(err).Remedy, "remove it")
		})
	}
}
