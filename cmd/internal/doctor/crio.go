package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/toolkit"
	"nvshim/gpu/diagnose"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

const crioDropIns = "/etc/crio/crio.conf.d"

// crioFile is the part of a CRI-O config file that bears on GPUs.
type crioFile struct {
	Crio struct {
		Runtime struct {
			cdiFolders
			Runtimes map[string]crioRuntime
		}
	}
}

type crioRuntime struct {
	Path    string `toml:"runtime_path"`
	Monitor string `toml:"monitor_path"`
}

// crioConfig is what all of CRI-O's config files say together.
type crioConfig struct {
	cdiFolders
	runtimes map[string]crioRuntime
	err      error
}

// readCRIO returns nil if the host has no CRI-O.
func readCRIO() *crioConfig {
	if program.Find("crio") == "" {
		return nil
	}
	c := &crioConfig{runtimes: map[string]crioRuntime{}}
	dropIns, _ := filepath.Glob(crioDropIns + "/*")
	for _, path := range append([]string{"/etc/crio/crio.conf"}, dropIns...) {
		// A later file replaces a runtime's whole table.
		var file crioFile
		c.err = cmp.Or(c.err, readTOML(&file, path))
		maps.Copy(c.runtimes, file.Crio.Runtime.Runtimes)
		if file.Crio.Runtime.Folders != nil {
			c.cdiFolders = file.Crio.Runtime.cdiFolders
		}
	}
	return c
}

func (c *crioConfig) check() diagnose.Finding {
	const check diagnose.Check = "CRI-O"
	if c.err != nil {
		return check.FailWith(c.err)
	}
	var ours []string
	for _, name := range slices.Sorted(maps.Keys(c.runtimes)) {
		runtime := c.runtimes[name]
		if filepath.Base(runtime.Path) != containerd.WrapperName {
			continue
		}
		// CRI-O itself only logs that it ignores such a runtime.
		for _, path := range []string{runtime.Path, cmp.Or(runtime.Monitor, "conmon")} {
			if program.Find(path) == "" {
				return check.Fail(fmt.Sprintf("the runtime %s runs %s, which is missing", name, path), "correct its runtime_path or monitor_path")
			}
		}
		ours = append(ours, name)
	}
	switch {
	case len(ours) > 0:
		return check.OK("the runtime " + strings.Join(ours, ", "))
	case c.reachesGPUs() == nil:
		return check.OK("no runtime runs " + containerd.WrapperName + ", so pods get GPUs only through CDI")
	default:
		return check.Warn("no runtime runs "+containerd.WrapperName, "copy contrib/crio/50-nvshim.conf to "+crioDropIns+", and restart CRI-O")
	}
}

// waysToToolkit returns a problem for each way by which CRI-O leads pods to NVIDIA's toolkit. c may be nil.
func (c *crioConfig) waysToToolkit() []problem.Problem {
	if c == nil {
		return nil
	}
	var ways []problem.Problem
	for _, name := range slices.Sorted(maps.Keys(c.runtimes)) {
		if toolkit.IsRuntime(c.runtimes[name].Path) {
			ways = append(ways, problem.Causef("CRI-O's runtime %s is NVIDIA's, so a pod can take any GPU through it", name).
				Remedyf("set its runtime_path to that of %s", containerd.WrapperName))
		}
	}
	if hook := toolkitHookFile(); hook != "" {
		ways = append(ways, problem.Causef("%s makes CRI-O run NVIDIA's toolkit, so a pod can take any GPU", hook).Remedyf("remove that file"))
	}
	return ways
}

// toolkitHookFile returns a file that makes CRI-O and Podman add NVIDIA's hook to containers, or "".
func toolkitHookFile() string {
	for _, folder := range []string{"/etc", "/run", "/usr/share"} {
		files, _ := filepath.Glob(folder + "/containers/oci/hooks.d/*.json")
		for _, file := range files {
			content, _ := os.ReadFile(file)
			if strings.Contains(string(content), "/nvidia-container-") {
				return file
			}
		}
	}
	return ""
}
