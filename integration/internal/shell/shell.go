// Package shell has the small file and command chores of the test bed.
package shell

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

// Run returns a command's output, or an error that includes it.
func Run(name string, args ...string) (string, error) {
	output, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		return string(output), fmt.Errorf("%s %s: %w\n%s", name, strings.Join(args, " "), err, output)
	}
	return string(output), nil
}

// Compile builds C source into the file at path. The result may come from an earlier call with the
// same source and flags, so the files that those name must not change during a run.
func Compile(path, source string, flags ...string) error {
	return BuildOnce(path, append([]string{source}, flags...), func() error { return runGCC(path, source, flags) })
}

func runGCC(path, source string, flags []string) error {
	if err := makeRoom(path); err != nil {
		return err
	}
	cmd := exec.Command("gcc", append([]string{"-Wall", "-o", path, "-x", "c", "-", "-x", "none"}, flags...)...)
	cmd.Stdin = strings.NewReader(source)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("compile %s: %w\n%s", path, err, output)
	}
	return nil
}

// WriteFile puts a new file at path, as a package manager would: hard links to
// the old one keep the old content.
func WriteFile(path, content string, mode fs.FileMode) error {
	if err := makeRoom(path); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), mode)
}

// Copy puts an executable copy of source at path.
func Copy(path, source string) error {
	content, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	return WriteFile(path, string(content), 0o755)
}

// Link puts a symbolic link at path.
func Link(path, target string) error {
	if err := makeRoom(path); err != nil {
		return err
	}
	return os.Symlink(target, path)
}

func makeRoom(path string) error {
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return os.MkdirAll(filepath.Dir(path), 0o755)
}

// Triplet names Debian's library folder for this architecture.
func Triplet() string {
	return map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH] + "-linux-gnu"
}
