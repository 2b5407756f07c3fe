package cdi

import (
	"os"
	"path/filepath"
	"slices"

	"sigs.k8s.io/yaml"
	cdispec "tags.cncf.io/container-device-interface/specs-go"
)

// File is a CDI file on the host.
type File struct {
	Path string
	Spec cdispec.Spec
}

// Installed returns the files of Kind in the folders that engines read. Like an
// engine, it passes over those that it cannot parse.
func Installed() []File {
	var files []File
	for _, folder := range []string{"/etc/cdi", "/var/run/cdi"} {
		paths, _ := filepath.Glob(folder + "/*")
		for _, path := range paths {
			if extension := filepath.Ext(path); extension != ".yaml" && extension != ".json" {
				continue
			}
			file := File{Path: path}
			content, _ := os.ReadFile(path)
			if yaml.Unmarshal(content, &file.Spec) == nil && file.Spec.Kind == Kind && !hasNulls(file.Spec) {
				files = append(files, file)
			}
		}
	}
	return files
}

func hasNulls(spec cdispec.Spec) bool {
	return slices.ContainsFunc(append(slices.Clip(spec.Devices), cdispec.Device{ContainerEdits: spec.ContainerEdits}), func(d cdispec.Device) bool {
		return slices.Contains(d.ContainerEdits.DeviceNodes, nil) || slices.Contains(d.ContainerEdits.Mounts, nil) || slices.Contains(d.ContainerEdits.Hooks, nil)
	})
}
