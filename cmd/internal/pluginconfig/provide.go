package pluginconfig

import (
	"cmp"
	"reflect"
	"strings"

	"go.yaml.in/yaml/v3"

	"nvshim/gpu/deviceplugin"
	"nvshim/internal/problem"
)

// ForPod returns the content to give to a plugin in a pod, or the error with which that plugin would
// refuse it. With useCDI, the result has the strategy cdi-cri in place of any other. The messages call
// the file name. ForPod logs nothing, and ignores flags and variables.
func ForPod(name string, content []byte, useCDI bool) ([]byte, error) {
	f := newFlags()
	f.configFile = name
	wanted, _, err := f.reload(content)
	if err != nil {
		return nil, err
	}
	if !useCDI {
		return content, wanted.CheckForPod()
	}
	wanted.ListStrategies = []string{deviceplugin.ListAsCDIDevices}
	top, _ := parseYAML(name, content)
	root := cmp.Or(top.node, &yaml.Node{})
	*valueOf(valueOf(valueOf(root, "flags"), "plugin"), "deviceListStrategy") = yaml.Node{Kind: yaml.ScalarNode, Value: deviceplugin.ListAsCDIDevices}
	edited, _ := yaml.Marshal(root)
	// A new key would hide one that the file takes from a merge.
	if got, _, err := f.reload(edited); err != nil || !reflect.DeepEqual(got, wanted) {
		return nil, problem.Causef("cannot set flags.plugin.deviceListStrategy in %s", name).Remedyf("write its section flags without anchors and merges")
	}
	return edited, wanted.CheckForPod()
}

// valueOf returns the node under a key, which it adds if need be. An empty node becomes a mapping.
func valueOf(mapping *yaml.Node, key string) *yaml.Node {
	if mapping.Kind != yaml.MappingNode {
		*mapping = yaml.Node{Kind: yaml.MappingNode}
	}
	for i := 0; i < len(mapping.Content); i += 2 {
		if strings.EqualFold(mapping.Content[i].Value, key) {
			return mapping.Content[i+1]
		}
	}
	added := &yaml.Node{}
	mapping.Content = append(mapping.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: key}, added)
	return added
}
