// Package request reads what a container asks for. It looks at the spec only,
// so a container that asks for nothing costs no access to the host.
package request

import (
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// DevicesVariable is the environment variable that names GPUs.
const DevicesVariable = "NVIDIA_VISIBLE_DEVICES"

// Request asks for the driver and for GPUs. The zero value asks for the
// driver alone.
type Request struct {
	All bool
	// IDs are as the container spelled them. They are empty if All is set.
	IDs []string
}

// Read returns the container's request, or false if it makes none.
func Read(env []string, hooks *specs.Hooks) (Request, bool) {
	if editedThroughCDI(hooks) {
		return Request{}, false
	}
	var ids []string
	for item := range strings.SplitSeq(lookup(env, DevicesVariable), ",") {
		if item = strings.TrimSpace(item); item != "" {
			ids = append(ids, item)
		}
	}
	if len(ids) == 0 || slices.ContainsFunc(ids, func(id string) bool { return strings.EqualFold(id, "void") }) {
		return Request{}, false
	}
	for _, id := range ids {
		switch strings.ToLower(id) {
		case "all":
			return Request{All: true}, true
		case "none":
			return Request{}, true
		}
	}
	return Request{IDs: ids}, true
}

// lookup returns the last value of key, which is the one the process gets.
func lookup(env []string, key string) string {
	for _, entry := range slices.Backward(env) {
		if value, found := strings.CutPrefix(entry, key+"="); found {
			return value
		}
	}
	return ""
}

// editedThroughCDI recognises NVIDIA's CDI edits by their hooks. Recent ones
// also set the variable to "void", but older ones leave an image's "all" in
// place, and honouring that would widen what the engine granted.
func editedThroughCDI(hooks *specs.Hooks) bool {
	return hooks != nil && slices.ContainsFunc(hooks.CreateContainer, func(hook specs.Hook) bool {
		name := path.Base(hook.Path)
		return name == "nvidia-cdi-hook" || name == "nvidia-ctk"
	})
}
