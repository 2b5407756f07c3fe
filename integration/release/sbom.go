package main

import (
	"bytes"
	"slices"
	"time"

	cdx "github.com/CycloneDX/cyclonedx-go"
	"github.com/google/licensecheck"

	"nvshim/integration/internal/notices"
)

// sbom returns the release's software bill of materials. The document has no serial number, which
// would differ from build to build.
func (r release) sbom(components []notices.Component) ([]byte, error) {
	const name = "containerd-shim-nvidia-v2"
	var libraries []cdx.Component
	var refs []string
	for _, c := range components {
		refs = append(refs, c.PURL)
		libraries = append(libraries, cdx.Component{
			BOMRef: c.PURL, Type: cdx.ComponentTypeLibrary, Name: c.Name, Version: c.Version, PackageURL: c.PURL, Licenses: licensesOf(c),
		})
	}
	bom := cdx.NewBOM()
	bom.Metadata = &cdx.Metadata{
		Timestamp: r.created.Format(time.RFC3339),
		Component: &cdx.Component{BOMRef: name, Type: cdx.ComponentTypeApplication, Name: name, Version: r.version},
	}
	bom.Components = &libraries
	bom.Dependencies = &[]cdx.Dependency{{Ref: name, Dependencies: &refs}}

	var content bytes.Buffer
	err := cdx.NewBOMEncoder(&content, cdx.BOMFileFormatJSON).SetPretty(true).EncodeVersion(bom, cdx.SpecVersion1_6)
	return content.Bytes(), err
}

// licensesOf names the licences that are recognised in a component's files.
func licensesOf(c notices.Component) *cdx.Licenses {
	// glibc's files also hold the licences of tools that the image does not contain.
	if c.Name == "glibc" {
		return &cdx.Licenses{{License: &cdx.License{ID: "LGPL-2.1-or-later"}}}
	}
	var ids []string
	for _, text := range c.Files {
		for _, match := range licensecheck.Scan([]byte(text)).Match {
			// This is licensecheck's own name for the PATENTS file of Go, and no SPDX identifier.
			if match.ID != "GooglePatentsFile" {
				ids = append(ids, match.ID)
			}
		}
	}
	if len(ids) == 0 {
		return &cdx.Licenses{{License: &cdx.License{Name: "Not recognised: see the third-party notices"}}}
	}
	slices.Sort(ids)
	var licenses cdx.Licenses
	for _, id := range slices.Compact(ids) {
		licenses = append(licenses, cdx.LicenseChoice{License: &cdx.License{ID: id}})
	}
	return &licenses
}
