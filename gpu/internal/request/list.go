package request

import (
	"slices"
	"strings"

	"tags.cncf.io/container-device-interface/pkg/parser"
)

// List is what one source says about devices, before it is interpreted.
type List struct {
	// Source names the source in messages. It is empty if the source says nothing at all.
	Source string
	// IDs may hold CDI names, and the words "all", "none" and "void".
	IDs []string
	// Channels are IMEX channels.
	Channels []string
}

// Asks reports whether the list asks for anything, if only for the driver.
func (l List) Asks() bool {
	return len(l.IDs) > 0 && !slices.ContainsFunc(l.IDs, func(id string) bool { return strings.EqualFold(withoutKind(id), "void") })
}

// SaysVoid reports whether the source declines both the GPUs and the driver, with "void" or
// with an empty value.
func (l List) SaysVoid() bool {
	return l.Source != "" && !l.Asks()
}

// SaysNone reports whether the list asks for the driver without a GPU.
func (l List) SaysNone() bool {
	var r Request
	r.readDevices(l.IDs)
	return l.Asks() && !r.All && len(r.IDs) == 0
}

// nvidiaName splits a CDI name of one of NVIDIA's vendors, such as nvidia.com or
// k8s.device-plugin.nvidia.com. For anything else, it returns empty strings.
func nvidiaName(id string) (class, name string) {
	vendor, class, name := parser.ParseDevice(id)
	if !strings.HasSuffix("."+vendor, ".nvidia.com") {
		return "", ""
	}
	return class, name
}

// withoutKind turns the CDI name of a GPU into its id, and leaves anything else as it is.
func withoutKind(id string) string {
	if class, name := nvidiaName(id); class == "gpu" {
		return name
	}
	return id
}

// items splits a comma-separated list, and drops spaces and empty items.
func items(list string) []string {
	var items []string
	for item := range strings.SplitSeq(list, ",") {
		item = strings.TrimSpace(item)
		if item != "" {
			items = append(items, item)
		}
	}
	return items
}
