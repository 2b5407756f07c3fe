package setup

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// DefaultFolder is the usual value of Wanted.Folder.
const DefaultFolder = "/opt/nvshim"

const (
	nvshimName = "nvshim"
	// stagingPrefix begins the name of a folder with programs that are not in use yet.
	stagingPrefix = ".staged-"
)

var programNames = []string{nvshimName, containerd.ShimName}

// CheckFolder accepts only a folder that is plainly ours, because removal deletes the programs in it.
// The path also ends up in units, where other characters have meanings.
func CheckFolder(folder string) error {
	if !regexp.MustCompile(`^(/\w[\w.-]*)+/nvshim$`).MatchString(folder) {
		return problem.Causef("%q cannot hold the programs", folder).Remedyf("name an absolute path of letters, digits and dashes that ends in /nvshim")
	}
	if regexp.MustCompile(`^(/var)?/(run|tmp|dev)/`).MatchString(folder) {
		return problem.Causef("%s would not outlast a reboot, and no pod could start without it", folder).Remedyf("name a folder on the node's disk")
	}
	return nil
}

func (w Wanted) binFolder() string {
	return filepath.Join(w.Folder, "bin")
}

// stage returns a folder of the host that has the image's programs. That is the folder of the installed
// programs if those are the same, and otherwise a new one beside it.
func (w Wanted) stage(image *os.Root, id string) (string, error) {
	abandoned, _ := filepath.Glob(filepath.Join(w.Folder, stagingPrefix+"*"))
	for _, folder := range abandoned {
		if err := os.RemoveAll(folder); err != nil {
			return "", err
		}
	}
	wanted, err := digestOfPrograms(image.Open)
	if err != nil {
		return "", err
	}
	installed, _ := digestOfPrograms(func(name string) (*os.File, error) { return os.Open(filepath.Join(w.binFolder(), name)) })
	if installed == wanted {
		return w.binFolder(), nil
	}
	staged := filepath.Join(w.Folder, stagingPrefix+id)
	err = os.MkdirAll(staged, 0o755)
	for _, name := range programNames {
		if err == nil {
			err = copyProgram(image, name, filepath.Join(staged, name))
		}
	}
	return staged, err
}

// removeStaged also removes the whole folder if nothing is installed in it.
func (w Wanted) removeStaged(id string) {
	_ = os.RemoveAll(filepath.Join(w.Folder, stagingPrefix+id))
	_ = unix.Rmdir(w.Folder)
}

func digestOfPrograms(open func(name string) (*os.File, error)) (string, error) {
	digest := sha256.New()
	for _, name := range programNames {
		file, err := open(name)
		if err != nil {
			return "", err
		}
		_, err = io.Copy(digest, file)
		if err := errors.Join(err, uncache(file), file.Close()); err != nil {
			return "", err
		}
	}
	return string(digest.Sum(nil)), nil
}

func copyProgram(image *os.Root, name, path string) error {
	source, err := image.Open(name)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	defer target.Close()
	_, err = io.Copy(target, source)
	return errors.Join(err, target.Sync(), uncache(source), uncache(target))
}

// uncache drops those pages of a file that no process has mapped. They would count as this pod's
// memory for as long as they stayed in the page cache.
func uncache(file *os.File) error {
	return unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)
}

// installPrograms moves the staged programs into place, if this is one of them.
func (r Request) installPrograms(ctx context.Context, live containerd.Live, result *Result) (changed bool, err error) {
	staged := program.OwnFolder()
	if !strings.HasPrefix(filepath.Base(staged), stagingPrefix) {
		return false, nil
	}
	output, err := exec.CommandContext(ctx, filepath.Join(staged, containerd.ShimName), "-version").CombinedOutput()
	if err != nil {
		return false, problem.Causef("the image's shim does not run on this node (%w), and was not installed: %.200q", err, output).Remedyf("use another image")
	}
	if err := r.upgradePrograms(ctx, staged, live, result); err != nil {
		return false, err
	}
	result.note("installed the programs in %s", r.binFolder())
	return true, nil
}

// movePrograms renames each program into place, because running shims execute the shim as their hook
// and nvshim as their probe. The two work together across releases, so no harm comes from the moment
// between the renames.
func (w Wanted) movePrograms(from string) error {
	err := os.MkdirAll(w.binFolder(), 0o755)
	for _, name := range programNames {
		if err == nil {
			err = os.Rename(filepath.Join(from, name), filepath.Join(w.binFolder(), name))
		}
	}
	return err
}

// linkPrograms keeps the installed programs in a new folder. A missing one is about to be replaced anyway.
func (w Wanted) linkPrograms(folder string) error {
	errs := []error{os.Mkdir(folder, 0o755)}
	for _, name := range programNames {
		if err := os.Link(filepath.Join(w.binFolder(), name), filepath.Join(folder, name)); !errors.Is(err, os.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
