package containerd

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
)

// document is decoded TOML. Its shape depends on containerd's version and plugins.
type document = map[string]any

// Current returns the config that containerd would start with now.
func (d Daemon) Current(ctx context.Context) (Effective, error) {
	text, err := os.ReadFile(d.Config)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return d.With(ctx, string(text), nil)
}

// With returns the config that containerd would start with if its main file held text.
// dropIns maps the paths of imported files to the content that they would have, where
// empty content means no file. Nothing is written outside a temporary folder.
func (d Daemon) With(ctx context.Context, text string, dropIns map[string]string) (Effective, error) {
	dir, err := os.MkdirTemp("", "nvshim")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	// containerd 1.x cannot dump a missing file. A file with only a version means the same.
	text = cmp.Or(text, "version = 2\n")
	var main document
	if err := toml.Unmarshal([]byte(text), &main); err != nil {
		return nil, NotTOML{err}
	}
	imports := d.importedFiles(text, dropIns)
	for i, file := range imports {
		content, replaced := dropIns[file]
		if replaced {
			imports[i] = filepath.Join(dir, fmt.Sprint(i, ".toml"))
			if err := os.WriteFile(imports[i], []byte(content), 0o600); err != nil {
				return nil, err
			}
		}
	}
	// containerd 1.x leaves a disabled plugin out of its dump. So enable CRI for the dump,
	// and put the list of disabled plugins back afterwards.
	disabled := d.HeaderOf(text).DisabledPlugins
	enablesCRI := slices.ContainsFunc(disabled, isCRI)
	if imports != nil || enablesCRI {
		main["imports"], main[disabledKey] = imports, slices.DeleteFunc(slices.Clone(disabled), isCRI)
		encoded, err := toml.Marshal(main)
		if err != nil {
			return nil, err
		}
		text = string(encoded)
	}
	if err := os.WriteFile(dir+"/config.toml", []byte(text), 0o600); err != nil {
		return nil, err
	}
	effective, err := d.dump(ctx, dir+"/config.toml")
	if err != nil {
		return nil, errors.New(strings.ReplaceAll(err.Error(), dir+"/config.toml", d.Config))
	}
	if enablesCRI {
		effective.add("", document{disabledKey: disabled})
	}
	return effective, nil
}

const disabledKey = "disabled_plugins"

func isCRI(plugin string) bool {
	return plugin == "cri" || strings.HasSuffix(plugin, ".cri") || strings.Contains(plugin, ".cri.")
}

// NotTOML is the error for a config that cannot be decoded.
type NotTOML struct {
	err error
}

func (e NotTOML) Error() string {
	reason := strings.TrimPrefix(e.err.Error(), "toml: ")
	bad, ok := errors.AsType[*toml.DecodeError](e.err)
	if ok {
		line, _ := bad.Position()
		return fmt.Sprintf("line %d is not valid TOML: %s", line, reason)
	}
	return "not valid TOML: " + reason
}

// Merge returns TOML with the keys of all the texts. A later text overrides an earlier one, key by key.
func Merge(texts ...string) (string, error) {
	merged := document{}
	for _, text := range texts {
		var next document
		if err := toml.Unmarshal([]byte(text), &next); err != nil {
			return "", NotTOML{err}
		}
		mergeInto(merged, next)
	}
	encoded, err := toml.Marshal(merged)
	return string(encoded), err
}

func mergeInto(target, source document) {
	for key, value := range source {
		targetTable, targetIsTable := target[key].(document)
		sourceTable, sourceIsTable := value.(document)
		if targetIsTable && sourceIsTable {
			mergeInto(targetTable, sourceTable)
		} else {
			target[key] = value
		}
	}
}

// Header holds the top-level keys of a main config file.
type Header struct {
	// Version is 0 if the file has none.
	Version int
	// Imports are absolute paths or patterns.
	Imports         []string
	DisabledPlugins []string `toml:"disabled_plugins"`
}

// HeaderOf decodes the text of a main config file. It returns the zero value for text
// that is not TOML.
func (d Daemon) HeaderOf(text string) Header {
	var header Header
	_ = toml.Unmarshal([]byte(text), &header)
	for i, pattern := range header.Imports {
		if !filepath.IsAbs(pattern) {
			header.Imports[i] = filepath.Join(filepath.Dir(d.Config), pattern)
		}
	}
	return header
}

// importedFiles expands the imports as containerd would. It returns nil for a file
// that has none.
func (d Daemon) importedFiles(text string, dropIns map[string]string) []string {
	var files []string
	for _, pattern := range d.HeaderOf(text).Imports {
		matches := []string{pattern}
		if strings.Contains(pattern, "*") {
			matches, _ = filepath.Glob(pattern)
		}
		for path := range dropIns {
			matched, _ := filepath.Match(pattern, path)
			if matched {
				matches = append(matches, path)
			}
		}
		slices.Sort(matches)
		// Return a list that is not nil even if nothing is left of the matches.
		files = slices.Grow(files, 1)
		// A config that containerd 1.x dumped lists the main file among its own imports.
		files = append(files, slices.DeleteFunc(slices.Compact(matches), func(file string) bool {
			content, replaced := dropIns[file]
			return file == d.Config || (replaced && content == "")
		})...)
	}
	return files
}

// run runs containerd. If that fails, the error is the last line of its stderr.
func (d Daemon) run(ctx context.Context, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, d.Program, args...)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	message := strings.TrimSpace(stderr.String())
	if err != nil && message != "" {
		return nil, errors.New(message[strings.LastIndexByte(message, '\n')+1:])
	}
	return output, err
}

func (d Daemon) dump(ctx context.Context, path string) (Effective, error) {
	output, err := d.run(ctx, "--config", path, "config", "dump")
	if err != nil {
		return nil, err
	}
	var config document
	if err := toml.Unmarshal(output, &config); err != nil {
		return nil, fmt.Errorf("the output of %s config dump: %w", d.Program, NotTOML{err})
	}
	effective := Effective{}
	effective.add("", config)
	delete(effective, "imports")
	return effective, nil
}
