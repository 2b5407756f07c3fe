package dependents

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/bundles"
	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/process"
	"nvshim/gpu"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// task is one running container. A pod has several.
type task struct {
	bundles.Bundle
	gpu.Use
	// runners are the paths of the container's shim and OCI runtime.
	runners []string
	// allocated is set for the sandbox of a pod. The containers that get its GPUs may be waiting for an
	// init container, or for their next restart.
	allocated gpu.Allocated
}

func (t task) programs() []string {
	return slices.Concat(t.runners, t.Hooks)
}

// runsOneOf does not follow a program that is a link, because all of ours lead to the shim.
func (t task) runsOneOf(programs []string) bool {
	place := func(name string) string {
		path := cmp.Or(program.Find(name), name)
		return filepath.Join(resolved(filepath.Dir(path)), filepath.Base(path))
	}
	return slices.ContainsFunc(t.programs(), func(own string) bool {
		return slices.ContainsFunc(programs, func(other string) bool { return place(own) == place(other) })
	})
}

func (t task) isInContainerdPod() bool {
	return t.Namespace != "" && t.Sandbox != ""
}

// runningTasks returns nil with an error.
func runningTasks() ([]task, error) {
	if os.Geteuid() != 0 {
		return nil, problem.Causef("cannot see the running containers").Remedyf("run this as root")
	}
	runners := runnersByBundle()
	var tasks []task
	for _, bundle := range bundles.All() {
		if bundle.LivePid() == 0 {
			continue
		}
		t, err := readTask(bundle)
		if errors.Is(err, fs.ErrNotExist) {
			// The container has been deleted meanwhile.
			continue
		}
		if err != nil {
			return nil, problem.Causef("cannot tell what the running container %s needs (%w)", bundle.ID, err).Remedyf("stop that container")
		}
		t.runners = append(t.runners, runners[resolved(bundle.Dir)]...)
		tasks = append(tasks, t)
	}
	return withAllocations(tasks)
}

func withAllocations(tasks []task) ([]task, error) {
	isSandbox := func(t task) bool { return t.Pod != nil && t.ID == t.Sandbox }
	if !slices.ContainsFunc(tasks, isSandbox) {
		return tasks, nil
	}
	// A mistake in the settings must not stop a removal. kubelet's default folder is used then.
	settings, _ := config.Load()
	pods, err := gpu.AllocatedPods(settings)
	if err != nil {
		return nil, err
	}
	for i, t := range tasks {
		if isSandbox(t) {
			tasks[i].allocated = pods[t.Pod.UID]
			tasks[i].HasGPUs = t.HasGPUs || tasks[i].allocated != gpu.Allocated{}
		}
	}
	return tasks, nil
}

func readTask(bundle bundles.Bundle) (task, error) {
	use, err := gpu.UseOf(bundle.Dir)
	if err != nil {
		return task{}, err
	}
	t := task{Bundle: bundle, Use: use}
	// containerd notes the shim in the first file, and the stock shim notes its OCI runtime in the second.
	for _, file := range []string{"shim-binary-path", "runtime"} {
		content, err := os.ReadFile(filepath.Join(bundle.Dir, file))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return task{}, err
		}
		for _, name := range behindDockersScript(strings.TrimSpace(string(content))) {
			t.runners = append(t.runners, cmp.Or(program.Find(name), name))
		}
	}
	return t, nil
}

// behindDockersScript returns the words of the script that Docker writes for a runtime with
// runtimeArgs, one of which is the program. For any other program, it returns only that.
func behindDockersScript(name string) []string {
	if filepath.Base(filepath.Dir(name)) == "runtimes" {
		script, _ := os.ReadFile(name)
		if words, isScript := strings.CutPrefix(string(script), "#!/bin/sh\n"); isScript {
			return strings.Fields(words)
		}
	}
	if name == "" {
		return nil
	}
	return []string{name}
}

// runnersByBundle returns what the host's processes tell beyond the bundles. A shim may run from
// another folder than the one that containerd noted, and only conmon knows the OCI runtime of a
// container of Podman or CRI-O.
func runnersByBundle() map[string][]string {
	runners := map[string][]string{}
	for _, p := range process.OfHost() {
		switch executable := p.Executable(); filepath.Base(executable) {
		case containerd.ShimName:
			runners[p.Dir()] = append(runners[p.Dir()], executable)
		case "conmon":
			dir := resolved(p.PathFlag("b", "bundle"))
			// Podman repeats --runtime among the arguments of its exit command, so the last value is not conmon's.
			runners[dir] = append(runners[dir], p.Flags("r", "runtime")...)
		}
	}
	return runners
}

// containersWith returns the containers and pods of which a task is needy. A pod has GPUs if any of its tasks has.
func containersWith(tasks []task, isNeedy func(task) bool) []Container {
	var needy, withGPUs []Container
	for _, t := range tasks {
		if isNeedy(t) {
			needy = append(needy, t.container())
		} else if t.HasGPUs {
			withGPUs = append(withGPUs, t.container())
		}
	}
	return Merge(needy, slices.DeleteFunc(withGPUs, func(c Container) bool {
		return !slices.ContainsFunc(needy, func(other Container) bool { return other.Namespace == c.Namespace && other.ID == c.ID })
	}))
}

func (t task) container() Container {
	c := Container{Namespace: t.Namespace, ID: cmp.Or(t.Sandbox, t.ID), HasGPUs: t.HasGPUs}
	if t.Pod != nil {
		c.PodNamespace, c.PodName = t.Pod.Namespace, t.Pod.Name
	}
	return c
}
