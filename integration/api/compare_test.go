package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
)

// breakingChanges lists what the module in dir has changed since an earlier
// snapshot in a way that breaks its users.
func breakingChanges(t *testing.T, earlier []byte, dir string) []string {
	t.Helper()
	current, err := snapshot(dir)
	require.NoError(t, err)
	before, after := typeCheck(t, earlier, dir), typeCheck(t, current, dir)

	tags := tagComparison{seen: map[types.Type]bool{}}
	for _, name := range before.Scope().Names() {
		counterpart := after.Scope().Lookup(name)
		if token.IsExported(name) && counterpart != nil {
			tags.compare(before.Scope().Lookup(name).Type(), counterpart.Type())
		}
	}
	changes := tags.changes
	for _, change := range apidiff.Changes(before, after).Changes {
		if !change.Compatible {
			changes = append(changes, change.Message)
		}
	}
	return changes
}

// typeCheck turns a snapshot into a package. Its imports are resolved in dir.
func typeCheck(t *testing.T, source []byte, dir string) *types.Package {
	t.Helper()
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "snapshot", source, 0)
	require.NoError(t, err)
	// Without a pattern, load would take the package in dir.
	paths := []string{"errors"}
	for _, spec := range file.Imports {
		paths = append(paths, strings.Trim(spec.Path.Value, `"`))
	}
	loaded, err := load(dir, packages.NeedName|packages.NeedTypes, paths...)
	require.NoError(t, err)
	imports := importer{}
	for _, pkg := range loaded {
		imports[pkg.PkgPath] = pkg.Types
	}
	config := types.Config{Importer: imports, IgnoreFuncBodies: true}
	pkg, err := config.Check("api", files, []*ast.File{file}, nil)
	require.NoError(t, err)
	return pkg
}

type importer map[string]*types.Package

func (i importer) Import(path string) (*types.Package, error) { return i[path], nil }

// A tagComparison finds changed JSON tags, which apidiff ignores. It walks two
// versions of a type side by side, and leaves every other difference to apidiff.
type tagComparison struct {
	seen    map[types.Type]bool
	changes []string
}

// container is a pointer, slice, array, map or channel type.
type container interface{ Elem() types.Type }

func (c *tagComparison) compare(before, after types.Type) {
	before, after = types.Unalias(before), types.Unalias(after)
	if c.seen[before] || reflect.TypeOf(before.Underlying()) != reflect.TypeOf(after.Underlying()) {
		return
	}
	c.seen[before] = true
	for method := range types.NewMethodSet(types.NewPointer(before)).Methods() {
		c.compareMember(method.Obj(), after)
	}
	switch old := before.Underlying().(type) {
	case container:
		c.compare(old.Elem(), after.Underlying().(container).Elem())
	case *types.Signature:
		signature := after.Underlying().(*types.Signature)
		c.compare(old.Params(), signature.Params())
		c.compare(old.Results(), signature.Results())
	case *types.Tuple:
		tuple := after.(*types.Tuple)
		for i := range min(old.Len(), tuple.Len()) {
			c.compare(old.At(i).Type(), tuple.At(i).Type())
		}
	case *types.Interface:
		for method := range old.Methods() {
			c.compareMember(method, after)
		}
	case *types.Struct:
		current := jsonFields(after)
		for name, field := range jsonFields(before) {
			counterpart, ok := current[name]
			if !ok {
				continue
			}
			if field.tag != counterpart.tag {
				owner := strings.TrimPrefix(before.String(), "api.")
				c.changes = append(c.changes, fmt.Sprintf("%s.%s: JSON tag changed from %q to %q", owner, name, field.tag, counterpart.tag))
			}
			c.compare(field.typ, counterpart.typ)
		}
	}
}

// compareMember compares a method with the one of the same name in a later type.
func (c *tagComparison) compareMember(method types.Object, after types.Type) {
	counterpart, _, _ := types.LookupFieldOrMethod(after, true, nil, method.Name())
	if counterpart != nil {
		c.compare(method.Type(), counterpart.Type())
	}
}

type jsonField struct {
	typ types.Type
	tag string
}

// jsonFields returns the exported fields of a struct by name, including those
// that embedded structs promote.
func jsonFields(typ types.Type) map[string]jsonField {
	fields := map[string]jsonField{}
	pointer, ok := typ.Underlying().(*types.Pointer)
	if ok {
		typ = pointer.Elem()
	}
	structure, ok := typ.Underlying().(*types.Struct)
	if !ok {
		return fields
	}
	for field := range structure.Fields() {
		if field.Embedded() {
			maps.Copy(fields, jsonFields(field.Type()))
		}
	}
	for i := range structure.NumFields() {
		field := structure.Field(i)
		if field.Exported() {
			fields[field.Name()] = jsonField{field.Type(), reflect.StructTag(structure.Tag(i)).Get("json")}
		}
	}
	return fields
}
