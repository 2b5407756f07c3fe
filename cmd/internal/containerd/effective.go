package containerd

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
)

// Effective is a config as containerd understands it, with its defaults and imports.
// A key is its path joined by spaces, and a value is JSON. Zero values are left out,
// because containerd treats them as absent.
type Effective map[string]string

// document is TOML of a shape that only containerd knows.
type document = map[string]any

// Current returns the config that containerd would start with now.
func (h Host) Current(ctx context.Context) (Effective, error) {
	text, err := os.ReadFile(h.Config)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return h.With(ctx, string(text), nil)
}

// With returns the config that containerd would start with if its main file held
// text. dropIns replace imported files by path, and an empty one stands for no file.
// Nothing is written outside a temporary folder.
func (h Host) With(ctx context.Context, text string, dropIns map[string]string) (Effective, error) {
	dir, err := os.MkdirTemp("", "nvshim")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	// containerd 1.x cannot dump a missing file, and this says no more than one.
	text = cmp.Or(text, "version = 2\n")
	var main document
	if err := toml.Unmarshal([]byte(text), &main); err != nil {
		return nil, notTOML(err)
	}
	imports := h.importedFiles(text, dropIns)
	for i, file := range imports {
		if content, replaced := dropIns[file]; replaced {
			imports[i] = filepath.Join(dir, fmt.Sprint(i, ".toml"))
			if err := os.WriteFile(imports[i], []byte(content), 0o600); err != nil {
				return nil, err
			}
		}
	}
	// containerd 1.x leaves a disabled plugin out of its dump.
	disabled := h.HeaderOf(text).DisabledPlugins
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
	effective, err := h.dump(ctx, dir+"/config.toml")
	if err != nil {
		return nil, errors.New(strings.ReplaceAll(err.Error(), dir+"/config.toml", h.Config))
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

func notTOML(err error) error {
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := bad.Position()
		return fmt.Errorf("line %d is not valid TOML: %s", line, strings.TrimPrefix(err.Error(), "toml: "))
	}
	return fmt.Errorf("not valid TOML: %s", strings.TrimPrefix(err.Error(), "toml: "))
}

// Header is what a main file says outside its tables.
type Header struct {
	// Version is 0 if the file has none.
	Version int
	// Imports are absolute.
	Imports         []string
	DisabledPlugins []string `toml:"disabled_plugins"`
}

// HeaderOf returns the zero value for text that is not TOML.
func (h Host) HeaderOf(text string) Header {
	var header Header
	_ = toml.Unmarshal([]byte(text), &header)
	for i, pattern := range header.Imports {
		if !filepath.IsAbs(pattern) {
			header.Imports[i] = filepath.Join(filepath.Dir(h.Config), pattern)
		}
	}
	return header
}

// importedFiles expands the imports as containerd would. It returns nil for a file
// that has none.
func (h Host) importedFiles(text string, dropIns map[string]string) []string {
	var files []string
	for _, pattern := range h.HeaderOf(text).Imports {
		matches := []string{pattern}
		if strings.Contains(pattern, "*") {
			matches, _ = filepath.Glob(pattern)
		}
		for path := range dropIns {
			if matched, _ := filepath.Match(pattern, path); matched {
				matches = append(matches, path)
			}
		}
		slices.Sort(matches)
		// A dump of containerd 1.x lists the main file among its own imports.
		files = append(slices.Grow(files, 1), slices.DeleteFunc(slices.Compact(matches), func(file string) bool {
			content, replaced := dropIns[file]
			return file == h.Config || (replaced && content == "")
		})...)
	}
	return files
}

func (h Host) run(ctx context.Context, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, h.Program, args...)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if complaint := strings.TrimSpace(stderr.String()); err != nil && complaint != "" {
		return nil, errors.New(complaint[strings.LastIndexByte(complaint, '\n')+1:])
	}
	return output, err
}

// IsVersion1 reports whether containerd is of the 1.x line.
func (h Host) IsVersion1(ctx context.Context) (bool, error) {
	output, err := h.run(ctx, "--version")
	words := strings.Fields(string(output))
	if err != nil || len(words) < 3 {
		return false, errors.Join(fmt.Errorf("%s does not tell its version: name containerd with --containerd", h.Program), err)
	}
	return strings.HasPrefix(strings.TrimPrefix(words[2], "v"), "1."), nil
}

func (h Host) dump(ctx context.Context, path string) (Effective, error) {
	output, err := h.run(ctx, "--config", path, "config", "dump")
	if err != nil {
		return nil, err
	}
	var config document
	if err := toml.Unmarshal(output, &config); err != nil {
		return nil, fmt.Errorf("the output of %s config dump: %w", h.Program, notTOML(err))
	}
	effective := Effective{}
	effective.add("", config)
	delete(effective, "imports")
	return effective, nil
}

func (e Effective) add(prefix string, table document) {
	for key, value := range table {
		if inner, ok := value.(document); ok {
			e.add(prefix+key+" ", inner)
		} else if encoded, _ := json.Marshal(value); !slices.Contains([]string{`""`, "0", "false", "[]"}, string(encoded)) {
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

// cri returns the prefix of the table that holds the runtimes.
func (e Effective) cri() string {
	if since2 := "plugins io.containerd.cri.v1.runtime containerd "; e[since2+"default_runtime_name"] != "" {
		return since2
	}
	return "plugins io.containerd.grpc.v1.cri containerd "
}

func (e Effective) text(key string) string {
	var text string
	_ = json.Unmarshal([]byte(e[key]), &text)
	return text
}

// DefaultRuntime returns the handler of pods that name none.
func (e Effective) DefaultRuntime() string {
	return e.text(e.cri() + "default_runtime_name")
}

// Handler is a CRI runtime's part of an Effective, without the prefix of its keys.
type Handler Effective

// Handlers returns the runtimes by name.
func (e Effective) Handlers() map[string]Handler {
	handlers := map[string]Handler{}
	for key, value := range e {
		if rest, found := strings.CutPrefix(key, e.cri()+"runtimes "); found {
			name, setting, _ := strings.Cut(rest, " ")
			if handlers[name] == nil {
				handlers[name] = Handler{}
			}
			handlers[name][setting] = value
		}
	}
	return handlers
}

// Text returns a setting that is a string.
func (h Handler) Text(setting string) string {
	return Effective(h).text(setting)
}

// HasOptions reports whether the handler passes any to its runtime.
func (h Handler) HasOptions() bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(h)), func(setting string) bool { return strings.HasPrefix(setting, "options ") })
}

// CRIDisabled reports whether kubelet could not use this containerd at all.
func (e Effective) CRIDisabled() bool {
	var disabled []string
	_ = json.Unmarshal([]byte(e[disabledKey]), &disabled)
	return slices.ContainsFunc(disabled, isCRI)
}

// The names by which a handler leads to us.
const (
	RuntimeType = "io.containerd.nvidia.v2"
	ShimName    = "containerd-shim-nvidia-v2"
	WrapperName = "nvshim-runc"
)

// IsOurs reports whether the handler runs our shim or our wrapper.
func (h Handler) IsOurs() bool {
	return h.Text("runtime_type") == RuntimeType || filepath.Base(h.Text("runtime_path")) == ShimName || filepath.Base(h.Text("options BinaryName")) == WrapperName
}
