package doctor

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/toolkit"
	"nvshim/gpu/diagnose"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

const crioDropIns = "/etc/crio/crio.conf.d"

// crioConfig is what CRI-O's config files say about its runtimes.
type crioConfig struct {
	// paths maps the name of each runtime to its program.
	paths map[string]string
	err   error
}

// readCRIO returns nil if the host has no CRI-O.
func readCRIO() *crioConfig {
	if program.Find("crio") == "" {
		return nil
	}
	c := &crioConfig{paths: map[string]string{}}
	dropIns, _ := filepath.Glob(crioDropIns + "/*")
	for _, path := range append([]string{"/etc/crio/crio.conf"}, dropIns...) {
		var file struct {
			Crio struct {
				Runtime struct {
					Runtimes map[string]struct {
						Path string `toml:"runtime_path"`
					}
				}
			}
		}
		content, _ := os.ReadFile(path)
		if err := toml.Unmarshal(content, &file); err != nil {
			c.err = problem.Causef("cannot read %s (%w)", path, err).Remedyf("repair that file")
		}
		for name, runtime := range file.Crio.Runtime.Runtimes {
			c.paths[name] = runtime.Path
		}
	}
	return c
}

func (c *crioConfig) check(hasCDI bool) diagnose.Finding {
	const check diagnose.Check = "CRI-O"
	if c.err != nil {
		return check.FailWith(c.err)
	}
	var ours []string
	for _, name := range slices.Sorted(maps.Keys(c.paths)) {
		if filepath.Base(c.paths[name]) != containerd.WrapperName {
			continue
		}
		if program.Find(c.paths[name]) == "" {
			return check.Fail(fmt.Sprintf("the runtime %s runs %s, which is missing", name, c.paths[name]), "correct its runtime_path")
		}
		ours = append(ours, name)
	}
	switch {
	case len(ours) > 0:
		return check.OK("the runtime " + strings.Join(ours, ", "))
	case hasCDI:
		return check.OK("no runtime runs " + containerd.WrapperName + ", so pods get GPUs only through CDI")
	default:
		return check.Warn("no runtime runs "+containerd.WrapperName, "add one in "+crioDropIns+", as the manual's contrib/crio shows")
	}
}

// waysToToolkit returns a problem for each way by which CRI-O leads pods to NVIDIA's toolkit. c may be nil.
func (c *crioConfig) waysToToolkit() []problem.Problem {
	if c == nil {
		return nil
	}
	var ways []problem.Problem
	for _, name := range slices.Sorted(maps.Keys(c.paths)) {
		if toolkit.IsRuntime(c.paths[name]) {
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
