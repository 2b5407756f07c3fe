package cdi

import (
	library "tags.cncf.io/container-device-interface/pkg/cdi"
	"tags.cncf.io/container-device-interface/pkg/parser"
	cdispec "tags.cncf.io/container-device-interface/specs-go"
)

// File is a CDI file on the host.
type File struct {
	Path string
	Spec cdispec.Spec
}

// Installed returns the files of Kind in the folders that engines read, with those that take
// precedence last. It uses the engines' own library, so it skips the files that they find invalid.
func Installed() []File {
	// NewCache never fails. It keeps the errors of single files to itself.
	cache, _ := library.NewCache(library.WithAutoRefresh(false))
	vendor, _ := parser.ParseQualifier(Kind)
	var files []File
	for _, spec := range cache.GetVendorSpecs(vendor) {
		if spec.Kind == Kind {
			files = append(files, File{Path: spec.GetPath(), Spec: *spec.Spec})
		}
	}
	return files
}
