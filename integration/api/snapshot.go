package main

import (
	"fmt"
	"go/format"
	"go/types"
	"maps"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/packages"
)

// snapshot returns the exported API of the module in dir as the source of one
// Go package, without function bodies.
//
// apidiff compares a type from another package by its name only, so it would
// miss a change to an internal type that users reach through an alias or a
// field. In the snapshot every reachable type of the module is in the same
// package, under an unexported name. apidiff pairs such types by where they are
// used, and compares their fields and methods even if they were moved or renamed.
func snapshot(dir string) ([]byte, error) {
	listed, err := load(dir, packages.NeedName|packages.NeedModule, "./...")
	if err != nil {
		return nil, err
	}
	var public []string
	for _, pkg := range listed {
		folders := strings.Split(pkg.PkgPath, "/")
		if pkg.Name != "main" && !slices.Contains(folders, "internal") && !slices.Contains(folders, "integration") {
			public = append(public, pkg.PkgPath)
		}
	}
	if len(public) == 0 {
		return nil, fmt.Errorf("%s has no public package", dir)
	}
	loaded, err := load(dir, packages.NeedName|packages.NeedTypes, public...)
	if err != nil {
		return nil, err
	}
	f := flattener{
		module:       listed[0].Module.Path,
		packages:     map[string]*types.Package{},
		imports:      map[string]string{},
		declarations: map[string]string{},
	}
	for _, pkg := range loaded {
		for _, name := range pkg.Types.Scope().Names() {
			f.export(pkg.Types.Scope().Lookup(name))
		}
	}
	return f.source()
}

// load is packages.Load, but fails if a package has errors.
func load(dir string, mode packages.LoadMode, patterns ...string) ([]*packages.Package, error) {
	loaded, err := packages.Load(&packages.Config{Dir: dir, Mode: mode}, patterns...)
	if err != nil {
		return nil, err
	}
	for _, pkg := range loaded {
		if len(pkg.Errors) > 0 {
			return nil, fmt.Errorf("load %s: %w", pkg.ID, pkg.Errors[0])
		}
	}
	return loaded, nil
}

// A flattener collects declarations from several packages into one.
type flattener struct {
	module       string
	packages     map[string]*types.Package // the module's packages, by the prefix of their names
	imports      map[string]string         // the paths of other modules' packages, by import name
	declarations map[string]string         // by the declared name
}

var (
	notInIdentifier = regexp.MustCompile(`\W`)
	// moduleType matches a type of the module, as typeString first prints it.
	moduleType = regexp.MustCompile(`<(\w+)>\.(\w+)`)
	// resultName matches the names that the compiler gives to unnamed results.
	resultName = regexp.MustCompile(`#rv\d+ `)
)

// prefix is what the names from a package start with: gpu_cdi for nvshim/gpu/cdi.
func (f *flattener) prefix(pkg *types.Package) string {
	return notInIdentifier.ReplaceAllString(strings.TrimPrefix(pkg.Path(), f.module+"/"), "_")
}

// export declares an object of a public package, if the object is exported.
func (f *flattener) export(object types.Object) {
	if !object.Exported() {
		return
	}
	prefix := f.prefix(object.Pkg())
	name := strings.ToUpper(prefix[:1]) + prefix[1:] + "_" + object.Name()
	typ := f.typeString(object.Type())
	switch object := object.(type) {
	case *types.Const:
		if strings.HasPrefix(typ, "untyped ") {
			typ = ""
		}
		f.declarations[name] = fmt.Sprintf("const %s %s = %s", name, typ, object.Val().ExactString())
	case *types.Var:
		f.declarations[name] = fmt.Sprintf("var %s %s", name, typ)
	case *types.Func:
		f.declarations[name] = "func " + name + strings.TrimPrefix(typ, "func")
	case *types.TypeName:
		f.declarations[name] = fmt.Sprintf("type %s = %s", name, typ)
	}
}

// typeString prints a type, and declares the module's types that it mentions.
func (f *flattener) typeString(typ types.Type) string {
	text := types.TypeString(typ, func(pkg *types.Package) string {
		prefix := f.prefix(pkg)
		if strings.HasPrefix(pkg.Path()+"/", f.module+"/") {
			f.packages[prefix] = pkg
			return "<" + prefix + ">"
		}
		f.imports[prefix] = pkg.Path()
		return prefix
	})
	for _, match := range moduleType.FindAllStringSubmatch(text, -1) {
		prefix, name := match[1], match[2]
		f.declareType(prefix+"_"+name, f.packages[prefix].Scope().Lookup(name).Type())
	}
	text = resultName.ReplaceAllString(text, "")
	return moduleType.ReplaceAllString(text, "${1}_${2}")
}

// declareType declares a named type with its exported fields and methods, or an alias.
func (f *flattener) declareType(name string, typ types.Type) {
	if f.declarations[name] != "" {
		return
	}
	// A type may refer to itself, so reserve its name first.
	f.declarations[name] = "type " + name
	named, ok := typ.(*types.Named)
	if !ok {
		f.declarations[name] += " = " + f.typeString(types.Unalias(typ))
		return
	}
	lines := []string{"type " + f.typeString(named) + " " + f.definition(named.Underlying())}
	for method := range named.Methods() {
		if method.Exported() {
			receiver := f.typeString(method.Signature().Recv().Type())
			signature := strings.TrimPrefix(f.typeString(method.Type()), "func")
			lines = append(lines, fmt.Sprintf("func (%s) %s%s", receiver, method.Name(), signature))
		}
	}
	slices.Sort(lines[1:])
	f.declarations[name] = strings.Join(lines, "\n")
}

// definition prints a type, leaving out the fields of a struct that users cannot reach.
func (f *flattener) definition(typ types.Type) string {
	structure, ok := typ.(*types.Struct)
	if !ok {
		return f.typeString(typ)
	}
	lines := []string{"struct {"}
	for i := range structure.NumFields() {
		field := structure.Field(i)
		tag := ""
		if structure.Tag(i) != "" {
			tag = fmt.Sprintf(" %#q", structure.Tag(i))
		}
		// An embedded field takes its name from its type, which the snapshot
		// renames. So it is written twice: embedded, for what it promotes, and
		// under its own name. A type of another module is not renamed.
		if field.Embedded() {
			embedded := f.typeString(field.Type())
			lines = append(lines, embedded+tag)
			if strings.Contains(embedded, ".") {
				continue
			}
		}
		if field.Exported() {
			lines = append(lines, field.Name()+" "+f.typeString(field.Type())+tag)
		}
	}
	if !types.Comparable(structure) {
		lines = append(lines, "_ []notComparable")
	}
	return strings.Join(append(lines, "}"), "\n")
}

func (f *flattener) source() ([]byte, error) {
	var text strings.Builder
	text.WriteString("// Code generated by `make api-snapshot`. DO NOT EDIT.\n\npackage api\n\n")
	for _, name := range slices.Sorted(maps.Keys(f.imports)) {
		fmt.Fprintf(&text, "import %s %q\n", name, f.imports[name])
	}
	text.WriteString("\ntype notComparable struct{}\n")
	for _, name := range slices.Sorted(maps.Keys(f.declarations)) {
		fmt.Fprintf(&text, "\n%s\n", f.declarations[name])
	}
	return format.Source([]byte(text.String()))
}
