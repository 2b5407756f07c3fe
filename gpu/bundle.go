package gpu

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/sys/atomicwriter"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/render/ocijson"
	"nvshim/internal/problem"
)

// bundle is an OCI bundle.
type bundle struct {
	dir    string
	config []byte
	spec   ocispec.Spec
	// reverted is set if config and spec have lost edits that the file still has.
	reverted bool
}

func readBundle(dir string) (*bundle, error) {
	b := &bundle{dir: dir}
	config, err := os.ReadFile(b.configPath())
	if err != nil {
		return nil, err
	}
	return b, b.setConfig(config)
}

func (b *bundle) setConfig(config []byte) error {
	b.config, b.spec = config, ocispec.Spec{}
	if err := json.Unmarshal(config, &b.spec); err != nil {
		return fmt.Errorf("parse %s: %w", b.configPath(), err)
	}
	return nil
}

func (b *bundle) configPath() string {
	return filepath.Join(b.dir, "config.json")
}

func (b *bundle) rootfs() string {
	if filepath.IsAbs(b.spec.Root.Path) {
		return b.spec.Root.Path
	}
	return filepath.Join(b.dir, b.spec.Root.Path)
}

// revertEarlierEdits prepares a bundle that runs a second time. Its request may have changed
// since the first run, and so may the host. This changes b, but not the file.
func (b *bundle) revertEarlierEdits() error {
	if _, edited := b.spec.ImagePlan(); !edited {
		return nil
	}
	added, noted := ocijson.AddedTo(&b.spec)
	if !noted {
		// Older releases noted their edits only in the record beside the spec.
		record, err := readRecord(b.dir)
		if err != nil {
			return problem.Causef("%s has GPU edits from an earlier run, and nothing says which they are (%w)", b.configPath(), err).
				Remedyf("create the bundle again, or restore the original file")
		}
		added = record.added()
	}
	config, err := ocijson.Revert(b.config, added)
	if err != nil {
		return fmt.Errorf("edit %s: %w", b.configPath(), err)
	}
	b.reverted = true
	return b.setConfig(config)
}

func (b *bundle) write(changes edits.Container) error {
	config, err := ocijson.Apply(b.config, &b.spec, changes)
	if err != nil {
		return fmt.Errorf("edit %s: %w", b.configPath(), err)
	}
	info, err := os.Stat(b.configPath())
	if err != nil {
		return err
	}
	if err := atomicwriter.WriteFile(b.configPath(), config, info.Mode().Perm()); err != nil {
		return fmt.Errorf("write %s: %w", b.configPath(), err)
	}
	return nil
}
