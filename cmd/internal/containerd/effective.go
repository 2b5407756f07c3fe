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

	"nvshim/internal/problem"
)

// Effective is a config as containerd understands it, including its defaults and imports.
// Each key is the names of a setting's tables and of the setting, joined by spaces. Each
// value is JSON. Zero values are left out, because containerd treats them as absent.
type Effective map[string]string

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
		return nil, notTOML(err)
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

func notTOML(err error) error {
	bad, ok := errors.AsType[*toml.DecodeError](err)
	if ok {
		line, _ := bad.Position()
		return fmt.Errorf("line %d is not valid TOML: %s", line, strings.TrimPrefix(err.Error(), "toml: "))
	}
	return fmt.Errorf("not valid TOML: %s", strings.TrimPrefix(err.Error(), "toml: "))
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

// IsVersion1 reports whether containerd is a 1.x release.
func (d Daemon) IsVersion1(ctx context.Context) (bool, error) {
	output, err := d.run(ctx, "--version")
	words := strings.Fields(string(output))
	if err == nil && len(words) < 3 {
		err = fmt.Errorf("it printed %.80q", output)
	}
	if err != nil {
		return false, problem.Causef("cannot get the version of %s (%w)", d.Program, err).Remedyf("name containerd with --containerd")
	}
	return strings.HasPrefix(strings.TrimPrefix(words[2], "v"), "1."), nil
}

func (d Daemon) dump(ctx context.Context, path string) (Effective, error) {
	output, err := d.run(ctx, "--config", path, "config", "dump")
	if err != nil {
		return nil, err
	}
	var config document
	if err := toml.Unmarshal(output, &config); err != nil {
		return nil, fmt.Errorf("the output of %s config dump: %w", d.Program, notTOML(err))
	}
	effective := Effective{}
	effective.add("", config)
	delete(effective, "imports")
	return effective, nil
}

func (e Effective) add(prefix string, table document) {
	for key, value := range table {
		inner, isTable := value.(document)
		if isTable {
			e.add(prefix+key+" ", inner)
			continue
		}
		encoded, _ := json.Marshal(value)
		if !slices.Contains([]string{`""`, "0", "false", "[]"}, string(encoded)) {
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

// cri returns the prefix of the keys in the table that holds the handlers. containerd 2.0
// moved that table.
func (e Effective) cri() string {
	const since2 = "plugins io.containerd.cri.v1.runtime containerd "
	if e[since2+"default_runtime_name"] != "" {
		return since2
	}
	return "plugins io.containerd.grpc.v1.cri containerd "
}

func (e Effective) text(key string) string {
	var text string
	_ = json.Unmarshal([]byte(e[key]), &text)
	return text
}

// DefaultHandler returns the name of the handler for pods that have no RuntimeClass.
func (e Effective) DefaultHandler() string {
	return e.text(e.cri() + "default_runtime_name")
}

// Handler holds the settings of one entry in CRI's runtimes table. Its keys are relative
// to that entry.
type Handler Effective

// Handlers returns the handlers by name.
func (e Effective) Handlers() map[string]Handler {
	handlers := map[string]Handler{}
	for key, value := range e {
		rest, found := strings.CutPrefix(key, e.cri()+"runtimes ")
		if found {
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

// HasOptions reports whether the handler has an options table that is not empty.
func (h Handler) HasOptions() bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(h)), func(setting string) bool { return strings.HasPrefix(setting, "options ") })
}

// CRIDisabled reports whether the CRI plugin, which kubelet needs, is disabled.
func (e Effective) CRIDisabled() bool {
	var disabled []string
	_ = json.Unmarshal([]byte(e[disabledKey]), &disabled)
	return slices.ContainsFunc(disabled, isCRI)
}

// The names by which a handler can select our shim or our runc wrapper.
const (
	RuntimeType = "io.containerd.nvidia.v2"
	ShimName    = "containerd-shim-nvidia-v2"
	WrapperName = "nvshim-runc"
)

// IsOurs reports whether the handler runs our shim or our wrapper.
func (h Handler) IsOurs() bool {
	return h.Text("runtime_type") == RuntimeType ||
		filepath.Base(h.Text("runtime_path")) == ShimName ||
		filepath.Base(h.Text("options BinaryName")) == WrapperName
}
