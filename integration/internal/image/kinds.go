package image

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"nvshim/integration/internal/shell"
)

// Arch is the architecture as musl and Vulkan name it.
func Arch() string {
	return strings.TrimSuffix(shell.Triplet(), "-linux-gnu")
}

// Loader returns the path of the machine's glibc loader.
func Loader() (string, error) {
	listing, err := shell.Run("ldd", "/bin/sh")
	for field := range strings.FieldsSeq(listing) {
		if strings.Contains(field, "/ld-linux") {
			return field, nil
		}
	}
	return "", errors.Join(err, errors.New("ldd names no loader"))
}

// MakeRHELStyle turns a Debian root into one that keeps its libraries in
// /usr/lib64, with a linker cache of the given format.
func MakeRHELStyle(root, cacheFormat string) error {
	multiarch := root + "/usr/lib/" + shell.Triplet()
	libraries, err := filepath.Glob(multiarch + "/*")
	for _, library := range libraries {
		err = errors.Join(err, os.Rename(library, root+"/usr/lib64/"+filepath.Base(library)))
	}
	return errors.Join(err,
		os.Remove(multiarch),
		os.Remove(root+"/etc/debian_version"),
		shell.WriteFile(root+"/etc/ld.so.conf", "include ld.so.conf.d/*.conf\n", 0o644),
		// RHEL's loader has this folder built in, and the machine's may not.
		shell.WriteFile(root+"/etc/ld.so.conf.d/"+shell.Triplet()+".conf", "/usr/lib64\n", 0o644),
		Ldconfig(root, "-c", cacheFormat))
}

// Distroless fills root with /check and glibc: no shell, ldconfig or linker cache.
func Distroless(root string) error {
	return errors.Join(
		shell.Compile(root+"/check", checkSource, "-ldl"),
		AddLibrariesOf(root, root+"/check"),
		shell.Link(root+"/lib", "usr/lib"),
		shell.Link(root+"/lib64", "usr/lib64"))
}

// Musl fills root with /bin/check and musl. It needs musl-gcc.
func Musl(root string) error {
	loader := "/lib/ld-musl-" + Arch() + ".so.1"
	compile := exec.Command("musl-gcc", "-o", root+"/bin/check", "-x", "c", "-")
	compile.Stdin = strings.NewReader(checkSource)
	return errors.Join(os.Mkdir(root+"/bin", 0o755), compile.Run(), shell.Copy(root+loader, loader))
}

// Add32Bit adds check32 and a 32-bit glibc to a Debian root. It needs a
// 32-bit C library for gcc.
func Add32Bit(root string) error {
	if err := shell.Compile(root+"/usr/bin/check32", checkSource, "-m32", "-idirafter", "/usr/include/"+shell.Triplet(), "-ldl"); err != nil {
		return err
	}
	libc, err := shell.Run("gcc", "-m32", "-print-file-name=libc.so.6")
	return errors.Join(err,
		shell.Copy(root+"/usr/lib32/libc.so.6", strings.TrimSpace(libc)),
		shell.Copy(root+"/usr/lib/ld-linux.so.2", "/lib/ld-linux.so.2"),
		shell.WriteFile(root+"/etc/ld.so.conf.d/zz_i386.conf", "/usr/lib32\n", 0o644),
		Ldconfig(root))
}
