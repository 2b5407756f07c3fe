// Package config reads the settings file that the shim and nvshim share.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"nvshim/gpu"
	"nvshim/internal/problem"
)

// Path is our settings file.
const Path = "/etc/containerd-shim-nvidia/config.toml"

// Result is the settings, with what `nvshim doctor` reports about them.
type Result struct {
	Settings gpu.Settings
	// Source is the file that was read, or empty if the defaults apply.
	Source string
	// Warnings are the same as Settings.Warnings, but keep cause and remedy apart.
	Warnings []problem.Problem
}

// Load reads the settings from Path. While that file is missing, it reads the configs of
// NVIDIA's toolkit, and if all are missing it returns the defaults. After an error, the
// caller must not act on the returned settings, which lack the operator's restrictions.
func Load() (gpu.Settings, error) {
	result, err := Read()
	return result.Settings, err
}

// Read is Load with more detail.
func Read() (Result, error) {
	return read(Path, ToolkitPath, OperatorPath)
}

// LoadFile returns the settings that would apply if the file at path, which must exist, were at Path.
func LoadFile(path string) (gpu.Settings, error) {
	source, text, err := readFirst(path)
	if err == nil && source == "" {
		err = problem.Causef("%s does not exist", path).Remedyf("name a settings file")
	}
	if err != nil {
		return gpu.Settings{}, err
	}
	f, _, err := readOwn(text, path, ToolkitPath, OperatorPath)
	if err != nil {
		return gpu.Settings{}, err
	}
	return f.settings(), nil
}

// CheckFile validates one settings file of ours, without regard to NVIDIA's. A missing file is valid.
func CheckFile(path string) error {
	_, text, err := readFirst(path)
	if err != nil {
		return err
	}
	if _, err := parseOwn(text); err != nil {
		return fmt.Errorf("%s, %w", path, err)
	}
	return nil
}

func read(path, toolkitPath, operatorPath string) (Result, error) {
	source, text, err := readFirst(path)
	if err != nil {
		return Result{}, err
	}
	var f file
	var result Result
	if source == "" {
		f, result, err = readToolkits(path, toolkitPath, operatorPath)
	} else {
		f, result, err = readOwn(text, path, toolkitPath, operatorPath)
	}
	if err != nil {
		return Result{}, err
	}
	result.Settings = f.settings()
	for _, warning := range result.Warnings {
		result.Settings.Warnings = append(result.Settings.Warnings, warning.Error())
	}
	return result, nil
}

// readOwn reads the text of our file, which takes the place of NVIDIA's files.
func readOwn(text []byte, path, toolkitPath, operatorPath string) (file, Result, error) {
	f, err := parseOwn(text)
	if err != nil {
		return file{}, Result{}, fmt.Errorf("%s, %w", path, err)
	}
	result := Result{Source: path}
	for _, other := range []string{toolkitPath, operatorPath} {
		warnings, err := f.checkRestrictions(assignments(text), path, other, other == operatorPath)
		if err != nil {
			return file{}, Result{}, err
		}
		result.Warnings = append(result.Warnings, warnings...)
	}
	return f, result, nil
}

// readToolkits reads NVIDIA's files while ours is missing. The first that exists gives the
// settings, and the second can only restrict them.
func readToolkits(path, toolkitPath, operatorPath string) (file, Result, error) {
	f := defaults()
	var result Result
	for _, other := range []string{toolkitPath, operatorPath} {
		source, text, err := readFirst(other)
		if err != nil {
			return file{}, Result{}, err
		}
		if source == "" {
			continue
		}
		translated, err := parseToolkit(text)
		if err != nil {
			return file{}, Result{}, fmt.Errorf("%s, %w", source, err)
		}
		if result.Source == "" {
			f, result.Source = translated, source
		}
		f.restrict(translated)
		if source == operatorPath {
			result.Warnings = warnOfDeletion(text, operatorPath, path)
		}
	}
	return f, result, nil
}

// readFirst returns the first of the files that exists, without its byte-order mark. The
// source is empty if none exists. A dangling link is an error and not a missing file,
// because its target may have held restrictions.
func readFirst(paths ...string) (source string, text []byte, err error) {
	for _, path := range paths {
		content, err := os.ReadFile(path)
		if err != nil {
			// Read first and look for a link second, because GPU Operator may delete its file in between.
			if _, linkErr := os.Readlink(path); errors.Is(err, fs.ErrNotExist) && linkErr != nil {
				continue
			}
			return "", nil, problem.Causef("cannot read the settings (%w)", err).Remedyf("make it a readable file, or remove it")
		}
		if bytes.HasPrefix(content, []byte{0xff, 0xfe}) || bytes.HasPrefix(content, []byte{0xfe, 0xff}) {
			return "", nil, problem.Causef("%s, line 1: the file is UTF-16", path).Remedyf("save it as UTF-8")
		}
		return path, bytes.TrimPrefix(content, []byte("\ufeff")), nil
	}
	return "", nil, nil
}
