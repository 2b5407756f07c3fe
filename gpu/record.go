package gpu

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/moby/sys/atomicwriter"

	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/render/ocijson"
	"nvshim/internal/problem"
)

const (
	// recordFile lies in an edited bundle, and holds the Explanation of its edits.
	recordFile   = "nvidia.json"
	recordFormat = 1
)

func (e Explanation) save(bundle string) error {
	e.Recorded = true
	content, err := json.Marshal(e)
	if err == nil {
		err = atomicwriter.WriteFile(filepath.Join(bundle, recordFile), content, 0o600)
	}
	if err != nil {
		return problem.Causef("cannot record the container's GPUs (%w)", err).Remedyf("make room in its bundle")
	}
	return nil
}

func readRecord(bundle string) (Explanation, error) {
	path := filepath.Join(bundle, recordFile)
	content, err := os.ReadFile(path)
	if err != nil {
		return Explanation{}, err
	}
	var e Explanation
	if err := json.Unmarshal(content, &e); err != nil || e.Format != recordFormat {
		return Explanation{}, problem.Causef("%s is damaged or from a newer release", path).Remedyf("read config.json beside it")
	}
	return e, nil
}

// added treats everything in the record as ours, because the record does not say what the
// spec had before.
func (e Explanation) added() ocijson.Added {
	added := ocijson.Added{MaskedPaths: e.MaskedPaths, Groups: e.Groups}
	for _, node := range e.Nodes {
		added.Nodes, added.Rules = append(added.Nodes, node.Path), append(added.Rules, ocispec.Number{Major: node.Major, Minor: node.Minor})
	}
	for _, mount := range e.Mounts {
		added.Mounts = append(added.Mounts, mount.Destination)
	}
	return added
}
