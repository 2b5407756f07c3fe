package containerd

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Effective is a config as containerd understands it, including its defaults and imports.
// Each key is the names of a setting's tables and of the setting, joined by spaces. Each
// value is JSON. Zero values are left out, because containerd treats them as absent.
type Effective map[string]string

func (e Effective) add(prefix string, table document) {
	// On containerd 2.x, an options table decides the cgroup driver even if all its values are zero.
	_, hasOptions := table["options"]
	if hasOptions && table["runtime_type"] == RuncType && strings.HasPrefix(prefix, criSince2) {
		e[prefix+SystemdCgroup] = "false"
	}
	for key, value := range table {
		inner, isTable := value.(document)
		if isTable {
			e.add(prefix+key+" ", inner)
			continue
		}
		encoded, _ := json.Marshal(value)
		if !slices.Contains([]string{`""`, "0", "false", "[]"}, string(encoded)) {
			e[prefix+key] = string(encoded)
		}
	}
}

// Differences returns the keys whose values differ, in order.
func (e Effective) Differences(other Effective) []string {
	all := maps.Clone(e)
	maps.Copy(all, other)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(key string) bool { return e[key] == other[key] })
}

const criSince2 = "plugins io.containerd.cri.v1.runtime containerd "

// cri returns the prefix of the keys in the table that holds the handlers. containerd 2.0
// moved that table.
func (e Effective) cri() string {
	if e[criSince2+"default_runtime_name"] != "" {
		return criSince2
	}
	return "plugins io.containerd.grpc.v1.cri containerd "
}

func (e Effective) text(key string) string {
	var text string
	_ = json.Unmarshal([]byte(e[key]), &text)
	return text
}

// DefaultHandler returns the name of the handler for pods that have no RuntimeClass.
func (e Effective) DefaultHandler() string {
	return e.text(e.cri() + "default_runtime_name")
}

// Handlers returns the handlers by name.
func (e Effective) Handlers() map[string]Handler {
	handlers := map[string]Handler{}
	for key, value := range e {
		rest, found := strings.CutPrefix(key, e.cri()+"runtimes ")
		if found {
			name, setting, _ := strings.Cut(rest, " ")
			if handlers[name] == nil {
				handlers[name] = Handler{}
			}
			handlers[name][setting] = value
		}
	}
	return handlers
}

// With returns a copy that has the given handlers, in place of any with their names, and the given default.
func (e Effective) With(handlers map[string]Handler, defaultHandler string) Effective {
	changed := maps.Clone(e)
	changed[e.cri()+"default_runtime_name"] = strconv.Quote(defaultHandler)
	for name, handler := range handlers {
		prefix := e.cri() + "runtimes " + name + " "
		maps.DeleteFunc(changed, func(key, _ string) bool { return strings.HasPrefix(key, prefix) })
		for setting, value := range handler {
			changed[prefix+setting] = value
		}
	}
	return changed
}

// CRIDisabled reports whether the CRI plugin, which kubelet needs, is disabled.
func (e Effective) CRIDisabled() bool {
	var disabled []string
	_ = json.Unmarshal([]byte(e[disabledKey]), &disabled)
	return slices.ContainsFunc(disabled, isCRI)
}
