package probe

import (
	"cmp"
	"errors"
	"os/exec"
	"strings"

	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// loader loads kernel modules, if the load_modules setting allows it.
type loader struct {
	allowed bool
	// asUser is set for an ordinary user. Only a setuid nvidia-modprobe can load a module then,
	// and not even that in the user namespace of a rootless engine.
	asUser bool
}

// remedy takes the remedy for root, and returns the one for whoever runs the probe.
func (l loader) remedy(forRoot string) string {
	if l.asUser {
		return host.NeedsRootOnce
	}
	return forRoot
}

// loadModules loads the two modules that CUDA needs. Nothing loads nvidia-uvm at boot, and until
// it is loaded, nvidia-smi works but CUDA fails.
func (l loader) loadModules(root kernel.Root) error {
	err := l.load("nvidia", nil, func() bool {
		_, err := root.ModuleVersion()
		return !errors.Is(err, kernel.ErrNotLoaded)
	})
	if err != nil {
		return problem.Causef("no NVIDIA driver is loaded (%w)", err).
			Remedyf("%s, or set NVIDIA_VISIBLE_DEVICES=void to run without a GPU", l.remedy("install the driver on this host"))
	}
	err = l.load("nvidia-uvm", []string{"--unified-memory"}, func() bool {
		majors, err := root.Majors()
		return err == nil && majors.UVM != 0
	})
	if err != nil {
		return problem.Causef("CUDA needs the nvidia-uvm kernel module, which does not load (%w)", err).
			Remedyf("%s", l.remedy("reinstall the driver's modules for the running kernel"))
	}
	return nil
}

// loadModeset loads the module that Vulkan and displays need. CUDA works without it.
func (l loader) loadModeset(root kernel.Root) error {
	return l.load("nvidia-modeset", []string{"--modeset"}, root.ModesetLoaded)
}

// load loads a module unless it is loaded already. It tries nvidia-modprobe before modprobe,
// because nvidia-modprobe knows the names that distributions give the modules.
func (l loader) load(module string, helperArgs []string, loaded func() bool) error {
	if loaded() {
		return nil
	}
	if !l.allowed {
		return errors.New("the load_modules setting is false")
	}
	failure := errors.New("found neither nvidia-modprobe nor modprobe")
	for _, command := range [][]string{append([]string{"nvidia-modprobe"}, helperArgs...), {"modprobe", module}} {
		path := program.Find(command[0])
		if path == "" {
			continue
		}
		output, _ := exec.Command(path, command[1:]...).CombinedOutput()
		if loaded() {
			return nil
		}
		firstLine, _, _ := strings.Cut(strings.TrimSpace(string(output)), "\n")
		failure = errors.New(cmp.Or(firstLine, command[0]+" did not load "+module))
	}
	if l.asUser {
		return errors.New("only root can load it")
	}
	return failure
}
