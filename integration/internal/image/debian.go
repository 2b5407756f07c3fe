// Package image builds container images from this machine's own programs, so
// that the tests need no registry.
package image

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"nvshim/integration/internal/shell"
)

//go:embed csrc/check.c
var checkSource string

// Debian fills root with a small system laid out as Debian is: a merged /usr, a
// multiarch library folder, and a linker cache written by the real ldconfig. It
// has the machine's glibc, a shell, a few tools and the check program.
func Debian(root string) error {
	errs := []error{
		os.MkdirAll(root+"/usr/lib64", 0o755),
		os.MkdirAll(root+"/run", 0o755),
		os.MkdirAll(root+"/tmp", 0o755),
		os.Chmod(root+"/tmp", 0o777|os.ModeSticky),
		shell.Link(root+"/var/run", "/run"),
		shell.WriteFile(root+"/etc/debian_version", "12\n", 0o644),
		shell.WriteFile(root+"/etc/passwd", "root:x:0:0::/:/bin/sh\n", 0o644),
		shell.WriteFile(root+"/etc/group", "root:x:0:\n", 0o644),
		shell.WriteFile(root+"/etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n", 0o644),
		shell.WriteFile(root+"/etc/ld.so.conf.d/libc.conf", "# libc default configuration\n/usr/local/lib\n", 0o644),
		shell.WriteFile(root+"/etc/ld.so.conf.d/"+shell.Triplet()+".conf", "/usr/lib/"+shell.Triplet()+"\n", 0o644),
		shell.Compile(root+"/usr/bin/check", checkSource, "-ldl"),
		AddLibrariesOf(root, root+"/usr/bin/check"),
	}
	for _, dir := range []string{"bin", "sbin", "lib", "lib64"} {
		errs = append(errs, shell.Link(root+"/"+dir, "usr/"+dir))
	}
	for _, name := range []string{"sh", "cat", "env", "head", "ls", "seq", "sleep", "stat", "stty", "true"} {
		errs = append(errs, AddProgram(root, name))
	}
	errs = append(errs, addDriversNeeds(root))
	ldconfig, err := findLdconfig()
	if err != nil {
		return err
	}
	return errors.Join(append(errs, shell.Copy(root+"/usr/sbin/ldconfig", ldconfig), Ldconfig(root))...)
}

// addDriversNeeds adds what NVIDIA's libraries link with, although newer glibcs
// leave some of it empty.
func addDriversNeeds(root string) error {
	var errs []error
	for _, name := range []string{"libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"} {
		path, err := shell.Run("gcc", "-print-file-name="+name)
		errs = append(errs, err, addLibrary(root, strings.TrimSpace(path)))
	}
	return errors.Join(errs...)
}

// ForDriverClient fills root with one program, in /usr/bin, and with as much of
// glibc as it and the driver's libraries need.
func ForDriverClient(root, program string) error {
	errs := []error{
		shell.Copy(root+"/usr/bin/"+filepath.Base(program), program),
		AddLibrariesOf(root, program),
		addDriversNeeds(root),
		shell.Link(root+"/lib", "usr/lib"),
		shell.Link(root+"/lib64", "usr/lib64"),
		shell.WriteFile(root+"/etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n/usr/lib/"+shell.Triplet()+"\n", 0o644),
	}
	const notice = "/usr/share/doc/libc6/copyright"
	if text, err := os.ReadFile(notice); err == nil {
		errs = append(errs, shell.WriteFile(root+notice, string(text), 0o644))
	}
	return errors.Join(errs...)
}

// AddProgram copies a program on the machine's PATH to /usr/bin, with its
// libraries.
func AddProgram(root, name string) error {
	program, err := exec.LookPath(name)
	if err != nil {
		return err
	}
	return errors.Join(shell.Copy(root+"/usr/bin/"+filepath.Base(name), program), AddLibrariesOf(root, program))
}

// AddLibrariesOf copies the loader and the libraries that a program needs.
func AddLibrariesOf(root, program string) error {
	listing, err := shell.Run("ldd", program)
	if err != nil {
		return err
	}
	for line := range strings.Lines(listing) {
		switch fields := strings.Fields(line); {
		case len(fields) > 2 && fields[1] == "=>":
			err = errors.Join(err, addLibrary(root, fields[2]))
		case len(fields) > 0 && filepath.IsAbs(fields[0]):
			err = errors.Join(err, shell.Copy(root+"/usr"+strings.TrimPrefix(fields[0], "/usr"), fields[0]))
		}
	}
	return err
}

func addLibrary(root, path string) error {
	return shell.Copy(filepath.Join(root, "usr/lib", shell.Triplet(), filepath.Base(path)), path)
}

// Ldconfig runs the machine's ldconfig on root.
func Ldconfig(root string, args ...string) error {
	ldconfig, err := findLdconfig()
	if err != nil {
		return err
	}
	_, err = shell.Run(ldconfig, append([]string{"-r", root}, args...)...)
	return err
}

func findLdconfig() (string, error) {
	// On Ubuntu, ldconfig is a script around ldconfig.real.
	for _, candidate := range []string{"/sbin/ldconfig.real", "/sbin/ldconfig", "ldconfig"} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("the test bed needs glibc's ldconfig: %w", exec.ErrNotFound)
}
