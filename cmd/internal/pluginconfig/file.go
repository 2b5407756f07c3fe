package pluginconfig

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sigs.k8s.io/yaml"

	"nvshim/gpu/deviceplugin"
)

// file is NVIDIA's format, and one key of ours.
type file struct {
	Version string `json:"version"`
	// Flags are matched with the command line's by fileKeys.
	Flags     map[string]json.RawMessage `json:"flags"`
	Exclude   []id                       `json:"exclude"`
	Resources struct {
		GPUs []deviceplugin.Naming `json:"gpus"`
		MIG  []deviceplugin.Naming `json:"mig"`
	} `json:"resources"`
	Sharing struct {
		TimeSlicing timeSlicing                `json:"timeSlicing"`
		MPS         map[string]json.RawMessage `json:"mps"`
	} `json:"sharing"`
	IMEX struct {
		ChannelIDs json.RawMessage `json:"channelIDs"`
		Required   json.RawMessage `json:"required"`
	} `json:"imex"`
}

type timeSlicing struct {
	RenameByDefault            bool `json:"renameByDefault"`
	FailRequestsGreaterThanOne bool `json:"failRequestsGreaterThanOne"`
	Resources                  []struct {
		Name     string          `json:"name"`
		Rename   string          `json:"rename"`
		Replicas int             `json:"replicas"`
		Devices  json.RawMessage `json:"devices"`
	} `json:"resources"`
}

// id is written as a string or as an index.
type id string

func (i *id) UnmarshalJSON(text []byte) error {
	if _, err := strconv.Atoi(string(text)); err == nil {
		*i = id(text)
		return nil
	}
	return json.Unmarshal(text, (*string)(i))
}

func texts(ids []id) []string {
	all := make([]string, len(ids))
	for n, i := range ids {
		all[n] = string(i)
	}
	return all
}

func readFile(path string) (file, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return file{}, err
	}
	asJSON, err := yaml.YAMLToJSONStrict(content)
	if err != nil {
		return file{}, fmt.Errorf("not valid YAML (%s)", strings.Join(strings.Fields(err.Error()), " "))
	}
	var f file
	decoder := json.NewDecoder(bytes.NewReader(asJSON))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&f); err != nil {
		if bad, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && bad.Field != "" {
			return file{}, fmt.Errorf("%s cannot be a %s", bad.Field, bad.Value)
		}
		return file{}, errors.New(strings.NewReplacer("json: ", "", "unknown field", "unknown key").Replace(err.Error()))
	}
	switch {
	case f.Version != "" && f.Version != "v1":
		return file{}, fmt.Errorf(`the version is %q, not "v1"`, f.Version)
	case len(f.Sharing.MPS) > 0:
		return file{}, errors.New("sharing.mps is not supported: use sharing.timeSlicing")
	}
	return f, nil
}

// flagValues returns the keys that stand for flags, by their dotted paths, with their
// values as a command line would spell them.
func (f file) flagValues() (map[string]string, error) {
	raw := map[string]json.RawMessage{"imex.channelIDs": f.IMEX.ChannelIDs, "imex.required": f.IMEX.Required}
	for key, value := range f.Flags {
		if key != "plugin" && key != "gfd" {
			raw["flags."+key] = value
			continue
		}
		var section map[string]json.RawMessage
		if err := json.Unmarshal(value, &section); err != nil {
			return nil, fmt.Errorf("flags.%s must hold keys", key)
		}
		for inner, value := range section {
			raw["flags."+key+"."+inner] = value
		}
	}
	values := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(raw)) {
		var one id
		var list []id
		switch text := raw[key]; {
		case len(text) == 0 || string(text) == "null":
		case json.Unmarshal(text, &one) == nil:
			values[key] = string(one)
		case json.Unmarshal(text, &list) == nil:
			values[key] = strings.Join(texts(list), ",")
		default:
			values[key] = string(text)
		}
	}
	return values, nil
}

// addTo sets what no flag can.
func (f file) addTo(config *deviceplugin.Config) (err error) {
	config.Exclude = append(config.Exclude, texts(f.Exclude)...)
	config.GPUNames, config.MIGNames = f.Resources.GPUs, f.Resources.MIG
	for _, namings := range [][]deviceplugin.Naming{config.GPUNames, config.MIGNames} {
		for i, naming := range namings {
			if naming.Pattern == "" {
				return fmt.Errorf("the resource %q has no pattern", naming.Name)
			}
			if namings[i].Name, err = resourceName(naming.Name); err != nil {
				return err
			}
		}
	}

	slicing := f.Sharing.TimeSlicing
	config.OnePerContainer = slicing.FailRequestsGreaterThanOne
	for _, r := range slicing.Resources {
		sharing := deviceplugin.Sharing{Replicas: r.Replicas}
		if sharing.Name, err = resourceName(r.Name); err != nil {
			return err
		}
		if r.Replicas < 2 || r.Replicas > deviceplugin.MaxUnits {
			return fmt.Errorf("the replicas of %s must be 2 to %d, not %d", r.Name, deviceplugin.MaxUnits, r.Replicas)
		}
		rename := r.Rename
		if rename == "" {
			if rename = sharing.Name; slicing.RenameByDefault {
				rename += ".shared"
			}
		}
		if sharing.Rename, err = resourceName(rename); err != nil {
			return err
		}
		var list []id
		switch {
		case len(r.Devices) == 0 || string(r.Devices) == `"all"`:
		case json.Unmarshal(r.Devices, &list) == nil && len(list) > 0:
			sharing.IDs = texts(list)
		case json.Unmarshal(r.Devices, &sharing.Count) != nil || sharing.Count < 1:
			return fmt.Errorf(`the devices of %s must be "all", a count or a list of ids`, r.Name)
		}
		config.Sharing = append(config.Sharing, sharing)
	}
	return nil
}

var validResource = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9._-]{0,50}[A-Za-z0-9])?$`)

func resourceName(name string) (string, error) {
	short := strings.TrimPrefix(name, "nvidia.com/")
	if !validResource.MatchString(short) {
		return "", fmt.Errorf("%q is not a resource name: write one like nvidia.com/gpu, of at most 63 characters", name)
	}
	return "nvidia.com/" + short, nil
}
