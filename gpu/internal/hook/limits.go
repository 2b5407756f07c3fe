package hook

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// wantedLimits works out the memory limits of a container that gets its GPUs from a CDI file. Only
// Memory and AllocatedMemory of the result count. A claim's share has a hook of its own.
func wantedLimits(p *hookargs.Plan, spec *ocispec.Spec) (request.Request, error) {
	// The shim limits the GPUs of the allocation, which leaves only those of claims.
	if spec.IsLimitedByShim() && len(p.ClaimedNodes) == 0 {
		return request.Request{}, nil
	}
	memory, err := request.ReadMemory(spec.Process.Env)
	allocated, allocationErr := allocatedMemory(kubelet.At(p.KubeletDir), spec)
	return request.Request{Memory: memory, AllocatedMemory: allocated}, cmp.Or(err, allocationErr)
}

// allocatedMemory returns the limits that a device plugin gave to the container, unless our shim has
// applied them already. It reads kubelet's checkpoint only for a container that may have some.
func allocatedMemory(dir kubelet.Dir, spec *ocispec.Spec) (map[string]uint64, error) {
	pod, _ := spec.Pod()
	if pod == nil || !request.MayHaveAllocatedMemory(spec) || spec.IsLimitedByShim() {
		return nil, nil //nolint:nilnil // A nil map holds no limits.
	}
	answers, err := dir.Allocations(pod.UID, pod.Container)
	return request.NewAllocation(answers).Memory(spec, err)
}

// limitMemory sets the container's limits on the GPUs with the given minors. This program cannot
// load NVML, so it runs nvshim, but only for a container that has a limit.
func limitMemory(p *hookargs.Plan, spec *ocispec.Spec, minors []int, state specs.State) error {
	wanted, err := wantedLimits(p, spec)
	switch {
	case err != nil:
		return err
	case len(minors) == 0 || (wanted.Memory == nil && len(wanted.AllocatedMemory) == 0):
		return nil
	case p.Inside:
		return problem.Causef("cannot limit the GPU memory, because the CDI file is from an earlier release").Remedyf("regenerate the CDI file")
	}
	nvshim := program.Find("nvshim", program.OwnFolder())
	if nvshim == "" {
		return problem.Causef("cannot limit the GPU memory, because nvshim was not found").Remedyf("install it beside the shim")
	}
	input, err := json.Marshal(state)
	if err != nil {
		return err
	}
	own := cmp.Or(wanted.Memory, &request.MemoryLimits{Hard: request.Unlimited})
	hook := hookargs.LimitNodesHook(nvshim, own.Soft, own.Hard, wanted.AllocatedMemory, minors)
	var stderr strings.Builder
	cmd := exec.Cmd{
		Path: hook.Path, Args: hook.Args, Env: hook.Env, Stdin: bytes.NewReader(input), Stderr: &stderr,
		// When the hook's time is up, the runtime kills only this process.
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	}
	if err := cmd.Run(); err != nil {
		if reason, explained := strings.CutPrefix(stderr.String(), "nvshim: "); explained {
			return errors.New(strings.TrimSpace(reason))
		}
		return fmt.Errorf("cannot limit the GPU memory, because %s failed (%w): %.200q", nvshim, err, stderr.String())
	}
	return nil
}
