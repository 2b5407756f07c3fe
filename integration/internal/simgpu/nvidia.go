package simgpu

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"nvshim/integration/internal/shell"
)

// Packages is a folder into which Debian's packages of one NVIDIA driver were unpacked.
type Packages string

func debianLibraryDir() string {
	return LibraryDir() + "/nvidia/current"
}

// Version returns the version of the unpacked driver.
func (p Packages) Version() (string, error) {
	const prefix = "libnvidia-ml.so."
	files, _ := filepath.Glob(string(p) + debianLibraryDir() + "/" + prefix + "*.*")
	if len(files) != 1 {
		return "", fmt.Errorf("%s holds no unpacked driver: use make test-driver", p)
	}
	return strings.TrimPrefix(filepath.Base(files[0]), prefix), nil
}

// Boot turns a host without a driver into a GPU host that has just booted, and runs NVIDIA's
// libraries and tools on top of the simulated kernel module.
func (p Packages) Boot() error {
	version, err := p.Version()
	if err != nil {
		return err
	}
	const module = stateDir + "/module.so"
	if err := errors.Join(p.Install(), installModprobe(modprobePath), LoadModule(version), compile(module, "module/*.c", "-shared", "-fPIC", "-fvisibility=hidden", "-ldl")); err != nil {
		return err
	}
	return shell.WriteFile("/etc/ld.so.preload", module+"\n", 0o644)
}

// Install does what dpkg and the packages' scripts would: it puts new files in place of
// any that are there, and links them into the usual folders through alternatives.
func (p Packages) Install() error {
	// Copy only the packages' /usr. Their /lib is left out, because /lib on the host is a
	// link.
	_, err := shell.Run("cp", "--archive", "--remove-destination", string(p)+"/usr", "/")
	libraries, _ := filepath.Glob(debianLibraryDir() + "/*.so.[0-9]")
	links := map[string]string{"/usr/bin/nvidia-smi": "/usr/lib/nvidia/current/nvidia-smi", "/usr/bin/nvidia-debugdump": "/usr/lib/nvidia/current/nvidia-debugdump"}
	for _, library := range libraries {
		links[filepath.Join(LibraryDir(), filepath.Base(library))] = library
	}
	for link, target := range links {
		alternative := "/etc/alternatives/nvidia--" + filepath.Base(link)
		err = errors.Join(err, shell.Link(link, alternative), shell.Link(alternative, target))
	}
	_, ldconfigErr := shell.Run("ldconfig")
	return errors.Join(err, ldconfigErr)
}

// Remove removes the files that carry the driver's version in their names, as an upgrade does.
func (p Packages) Remove() error {
	version, err := p.Version()
	if err != nil {
		return err
	}
	return errors.Join(RemoveDriver(version, LibraryDir()), RemoveDriver(version, debianLibraryDir()))
}
