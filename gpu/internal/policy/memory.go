package policy

import "nvshim/gpu/internal/request"

// opensLimitedGPU reports whether the container can open a GPU on which its allocation has a limit,
// whatever it is granted. It cannot decline such an allocation, because the limit would go with it.
func (c *candidate) opensLimitedGPU() bool {
	return len(c.memory) > 0 && c.Spec.AllowsAllDevices()
}

// addAllocatedMemory makes the allocation's limits part of any request.
func (c *candidate) addAllocatedMemory(req *request.Request) (err error) {
	req.AllocatedMemory = c.memory
	if len(c.memory) > 0 && req.NodesOnly {
		req.Memory, err = request.ReadMemory(c.Spec.Process.Env)
	}
	return err
}
