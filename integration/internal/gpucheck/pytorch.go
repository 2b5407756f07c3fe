package gpucheck

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
)

var (
	//go:embed pysrc/locate.py
	locateSource string
	//go:embed pysrc/product.py
	productSource string
)

// pyTorch is the host's installation of PyTorch. The zero value means that the host has
// none.
type pyTorch struct {
	Python string
	// Paths are the files and folders that Python needs.
	Paths []string
	// Mounts are the mounts that hold Paths, apart from the root filesystem.
	Mounts []string
	// LibraryPath is the host's LD_LIBRARY_PATH, split into folders.
	LibraryPath []string
}

func findPyTorch(s *step) (pyTorch, error) {
	if _, err := exec.LookPath("python3"); err != nil {
		return pyTorch{}, skipped("python3 is not on PATH")
	}
	output, err := s.run("python3", "-B", "-c", locateSource)
	if err != nil {
		return pyTorch{}, err
	}
	if output == "" {
		return pyTorch{}, skipped("the python3 on PATH has no PyTorch")
	}
	paths := strings.Split(strings.TrimSpace(output), "\n")
	return pyTorch{Python: paths[0], Paths: paths, Mounts: sandbox.MountsOf(paths), LibraryPath: filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))}, nil
}

func checkPyTorch(r *runner, g *rig, device string) {
	torch, driverFolders := r.job.Findings.PyTorch, foldersOf(r.job.Findings.DriverFiles)
	const absent = skipped("the host has no PyTorch")
	// The first import reads gigabytes from the disk.
	limit := 4 * r.job.StepLimit

	r.checkWithin(limit, "PyTorch multiplies matrices in a container, through the injected libcuda", func(s *step) error {
		if torch.Python == "" {
			return absent
		}
		root, err := overlayHost(s, g.dir+"/host")
		if err != nil {
			return err
		}
		// Remove the host's driver folders from the path, so that the container has to use
		// the injected driver.
		libraryPath := slices.DeleteFunc(slices.Clone(torch.LibraryPath), func(folder string) bool {
			resolved, _ := filepath.EvalSymlinks(folder)
			return slices.Contains(driverFolders, resolved)
		})
		c := container{device: device, root: root, flags: []string{"--env", "LD_LIBRARY_PATH=" + strings.Join(libraryPath, ":"), "--env", "PYTHONPATH=" + os.Getenv("PYTHONPATH")}}
		for _, mount := range torch.Mounts {
			c.flags = append(c.flags, "--mount", fmt.Sprintf("type=bind,src=%s,dst=%[1]s,options=rbind:ro", mount))
		}
		output, err := g.run(s, c, torch.Python, "-B", "-c", productSource)
		if err := verifyProduct(s, output, err); err != nil {
			return err
		}
		if !strings.Contains(output, "loaded "+injectedDir+"/") {
			return errors.New("the libcuda that was loaded is not the injected one")
		}
		return nil
	})
	r.checkWithin(limit, "PyTorch multiplies matrices outside a container", func(s *step) error {
		if torch.Python == "" {
			return absent
		}
		env := []string{"LD_LIBRARY_PATH=" + strings.Join(slices.Concat(torch.LibraryPath, driverFolders), ":"), "CUDA_CACHE_DISABLE=1"}
		output, err := s.runWith(env, torch.Python, "-B", "-c", productSource)
		return verifyProduct(s, output, err)
	})
}

func verifyProduct(s *step, output string, err error) error {
	if err != nil {
		return err
	}
	s.tell(output)
	if !strings.Contains(output, "the product is right") {
		return errors.New("the script did not confirm that the matrix product is right")
	}
	return nil
}

// overlayHost mounts an overlay of the host's files, and returns its path for use as a
// container's root. All writes to the overlay are stored in dir.
func overlayHost(s *step, dir string) (root string, err error) {
	root = dir + "/root"
	lower := "/"
	if s.job.Sandboxed {
		lower = sandbox.MachineRoot
	}
	overlay := func(lower, target string) error {
		layer := filepath.Join(dir, "layers", filepath.Base(target))
		if err := errors.Join(os.MkdirAll(layer+"/upper", 0o755), os.MkdirAll(layer+"/work", 0o755)); err != nil {
			return err
		}
		_, err := s.mount("overlay", target, 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", lower, layer))
		if errors.Is(err, unix.ENODEV) {
			return skipped("the kernel has no overlayfs")
		}
		return err
	}
	err = overlay(lower, root)
	usrIsSeparate, _ := mountinfo.Mounted("/usr")
	if usrIsSeparate && err == nil {
		err = overlay("/usr", root+"/usr")
	}
	return root, err
}
