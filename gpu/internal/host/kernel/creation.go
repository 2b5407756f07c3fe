package kernel

import "path"

// MayCreateNodes reports whether the operator lets programs create the nodes of the GPUs and the
// IMEX channels, nvidiactl and nvidia-modeset. If the module's parameter ModifyDeviceFiles is 0,
// the operator makes them, and a missing node was left out on purpose. This is the rule of
// nvidia-modprobe, which always creates the UVM nodes.
//
// Call it only for a node that is missing, because it may take one of the driver's locks.
func (r Root) MayCreateNodes() bool {
	return r.allowsCreation(paramsFile, "ModifyDeviceFiles")
}

// MayCreateCapability is MayCreateNodes for the node of a MIG capability, which has a switch of
// its own.
func (r Root) MayCreateCapability(name string) bool {
	return r.allowsCreation(path.Join(capabilitiesDir, name), "DeviceFileModify")
}

// allowsCreation also reads the original if the probe's copy allows it. Since the probe, the
// operator may have written to a capability's file, or mounted another file over the parameters.
func (r Root) allowsCreation(file, key string) bool {
	allows := func(text string) bool {
		value, found := numberField(text, key)
		return !found || value == 1
	}
	if copied, _ := r.readConstant(file); !allows(copied) {
		return false
	}
	original, _ := r.read(file)
	return allows(original)
}

// HasNode reports whether anything is at the path of a device node.
func (r Root) HasNode(path string) bool {
	return r.exists(path)
}
