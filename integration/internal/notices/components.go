// Package notices finds the third-party code that is linked into built programs, with its licences.
package notices

import (
	"bytes"
	"debug/buildinfo"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"nvshim/internal/problem"
)

// StandardLibrary is the name that vulnerability databases give to Go's standard library.
const StandardLibrary = "stdlib"

// Component is a piece of third-party software that a release contains.
type Component struct {
	Name, Version string
	// PURL is the package URL by which scanners know the component.
	PURL string
	// Source says where to get the source code.
	Source string
	// Files maps the path of each licence or notice inside the component to its text.
	Files map[string]string
}

// goPackage is the part of the output of `go list -json` that is needed here.
type goPackage struct {
	Dir    string
	HFiles []string
	Module *goModule
}

type goModule struct {
	Path, Version, Dir string
	Main               bool
}

// Linked returns the standard library and the modules that are linked into any of the programs,
// sorted by name. It must run in the checkout that the programs were built from.
func Linked(programs ...string) ([]Component, error) {
	found := components{}
	for _, program := range programs {
		if err := found.addProgram(program); err != nil {
			return nil, fmt.Errorf("collect the licences of %s: %w", program, err)
		}
	}
	return slices.SortedFunc(maps.Values(found), func(a, b Component) int { return strings.Compare(a.Name, b.Name) }), nil
}

// components holds components by name.
type components map[string]Component

func (c components) addProgram(program string) error {
	info, err := buildinfo.ReadFile(program)
	if err != nil {
		return err
	}
	root, err := runGo(nil, "env", "GOROOT")
	if err != nil {
		return err
	}
	goRoot := strings.TrimSpace(string(root))
	goVersion, _, _ := strings.Cut(strings.TrimPrefix(info.GoVersion, "go"), " ")
	if err := c.addPackage(goPackage{Dir: goRoot, Module: &goModule{Path: StandardLibrary, Version: goVersion, Dir: goRoot}}); err != nil {
		return err
	}

	packages, err := packagesOf(info)
	if err != nil {
		return err
	}
	for _, p := range packages {
		if p.Module == nil || p.Module.Main {
			continue
		}
		if err := c.addPackage(p); err != nil {
			return err
		}
	}
	for _, module := range info.Deps {
		if c[module.Path].Version != module.Version {
			return problem.Causef("the program has %s %s, and the checkout does not", module.Path, module.Version).Remedyf("build the program again")
		}
	}
	return nil
}

// packagesOf lists the packages of a program, under the settings that the program was built with.
func packagesOf(info *buildinfo.BuildInfo) ([]goPackage, error) {
	args := []string{"list", "-deps", "-json=Dir,HFiles,Module"}
	var env []string
	for _, setting := range info.Settings {
		switch setting.Key {
		case "-tags":
			args = append(args, "-tags="+setting.Value)
		case "CGO_ENABLED", "GOARCH", "GOOS":
			env = append(env, setting.Key+"="+setting.Value)
		}
	}
	listing, err := runGo(env, append(args, info.Path)...)
	if err != nil {
		return nil, err
	}
	var packages []goPackage
	for decoder := json.NewDecoder(bytes.NewReader(listing)); decoder.More(); {
		var p goPackage
		if err := decoder.Decode(&p); err != nil {
			return nil, err
		}
		packages = append(packages, p)
	}
	return packages, nil
}

func runGo(env []string, args ...string) ([]byte, error) {
	cmd := exec.Command("go", args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), env...), os.Stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go %s: %w", args[0], err)
	}
	return output, nil
}

var (
	licenceName = regexp.MustCompile(`(?i)^(licen[cs]es?|copying)([-_.].*)?$`)
	noticeName  = regexp.MustCompile(`(?i)^(notice|patents)([-_.].*)?$`)
	// copyrightComment matches a C comment that begins with a copyright line.
	copyrightComment = regexp.MustCompile(`(?s)/\*[\s*]*Copyright .*?\*/`)
)

// addPackage records the notices that apply to a package. A module may carry another project's code
// in a subfolder with its own licence, so every folder from the package's up to the module's is read.
func (c components) addPackage(p goPackage) error {
	module := p.Module
	component, known := c[module.Path]
	if !known {
		component = newComponent(*module)
		c[module.Path] = component
	}
	folder, err := filepath.Rel(module.Dir, p.Dir)
	if err != nil {
		return err
	}

	// The terms of NVIDIA's nvml.h are in the header only, and ask to be repeated in the documentation.
	for _, header := range p.HFiles {
		content, err := os.ReadFile(filepath.Join(p.Dir, header))
		if err != nil {
			return err
		}
		if comment := copyrightComment.Find(content); comment != nil {
			component.Files[filepath.Join(folder, header)] = string(comment)
		}
	}

	licensed := false
	for ; ; folder = filepath.Dir(folder) {
		hasLicence, err := component.addFolder(module.Dir, folder)
		if err != nil {
			return err
		}
		licensed = licensed || hasLicence
		if folder == "." {
			break
		}
	}
	if !licensed {
		return problem.Causef("%s %s has no licence file in %s", module.Path, module.Version, module.Dir).
			Remedyf("use a copy or a version that has one, or do without it")
	}
	return nil
}

func newComponent(module goModule) Component {
	source := "https://pkg.go.dev/" + module.Path + "@" + module.Version
	if module.Path == StandardLibrary {
		source = "https://go.dev/dl/go" + module.Version + ".src.tar.gz"
	}
	return Component{
		Name: module.Path, Version: module.Version, Source: source, Files: map[string]string{},
		PURL: "pkg:golang/" + module.Path + "@" + strings.ReplaceAll(module.Version, "+", "%2B"),
	}
}

// addFolder records the licences and notices in one folder under root, and reports whether there
// was a licence among them.
func (c Component) addFolder(root, folder string) (hasLicence bool, err error) {
	entries, err := os.ReadDir(filepath.Join(root, folder))
	if err != nil {
		return false, err
	}
	for _, entry := range entries {
		name := entry.Name()
		isLicence := licenceName.MatchString(name)
		// LICENSE.docs covers a module's documentation, which is not linked.
		isOtherFile := entry.IsDir() || slices.Contains([]string{".go", ".docs"}, filepath.Ext(name))
		if isOtherFile || (!isLicence && !noticeName.MatchString(name)) {
			continue
		}
		text, err := os.ReadFile(filepath.Join(root, folder, name))
		if err != nil {
			return false, err
		}
		c.Files[filepath.Join(folder, name)] = string(text)
		hasLicence = hasLicence || isLicence
	}
	return hasLicence, nil
}

// Glibc describes the C library in a sysroot of conda-forge, which repacks the given version and
// release of AlmaLinux's package.
func Glibc(sysroot, version string) (Component, error) {
	glibc := Component{
		Name: "glibc", Version: version, Files: map[string]string{},
		PURL:   "pkg:rpm/almalinux/glibc@" + version + "?distro=almalinux-8",
		Source: "glibc-" + version + ".src.rpm, in https://repo.almalinux.org/vault/",
	}
	folder := filepath.Join(sysroot, "usr/share/licenses/glibc")
	hasLicence, err := glibc.addFolder(folder, ".")
	if err == nil && !hasLicence {
		err = problem.Causef("glibc has no licence file in %s", folder).Remedyf("remove that sysroot, so that make installs it again")
	}
	return glibc, err
}
