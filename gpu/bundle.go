package gpu

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/log"
	"github.com/moby/sys/atomicwriter"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/hook"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/request"
)

// HookVerb is the first argument with which runc calls this executable as a
// prestart hook. A program that uses Editor must then call RunHook.
const HookVerb = hookargs.Verb

// RunHook takes the arguments after HookVerb. The process must exit afterwards.
func RunHook(args []string, stdin io.Reader) error {
	return hook.Run(args, stdin)
}

// Editor edits bundles.
type Editor struct {
	// LoadSettings is only called for a container that mentions GPUs, so that bad
	// settings cannot stop the others.
	LoadSettings func() (Settings, error)
	// HookLog names the file or fifo, relative to the bundle, that takes the
	// hook's warnings.
	HookLog string
}

// bundle is an OCI bundle as its engine wrote it.
type bundle struct {
	dir    string
	config []byte
	spec   request.Spec
	// reverted is set if config and spec have lost edits that the file still has.
	reverted bool
}

func readBundle(dir string) (*bundle, error) {
	b := &bundle{dir: dir}
	var err error
	if b.config, err = os.ReadFile(b.configPath()); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(b.config, &b.spec); err != nil {
		return nil, fmt.Errorf("parse %s: %w", b.configPath(), err)
	}
	return b, nil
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

// Edited is a bundle that was given the driver.
type Edited struct {
	editor Editor
	bundle *bundle
	edits  edits.Edits
}

// Groups returns the groups that a process needs in order to open the container's
// devices. The first process has them by the spec.
func (e *Edited) Groups() []uint32 {
	return e.edits.Groups
}

// Revise edits the bundle anew if something optional, such as a daemon's socket,
// has left the host since, and reports whether it did. Call it when the OCI
// runtime has failed to create the container.
func (e *Edited) Revise(ctx context.Context) bool {
	if !e.edits.Outdated() {
		return false
	}
	revised, err := e.editor.edit(ctx, e.bundle)
	if err != nil || revised == nil {
		return false
	}
	*e = *revised
	return true
}

// Edit gives the container in the bundle at the given absolute path what it asks
// for. If it gets nothing, the result is nil. Then, and if Edit fails, config.json
// is left as it was, unless it has hooks of NVIDIA's toolkit or edits of ours to lose.
func (e Editor) Edit(ctx context.Context, dir string) (*Edited, error) {
	b, err := readBundle(dir)
	if err != nil {
		return nil, err
	}
	if err := b.revertEarlierEdits(); err != nil {
		return nil, err
	}
	if !request.Mentions(&b.spec) && !b.reverted {
		return nil, nil
	}
	return e.edit(ctx, b)
}

// revertEarlierEdits serves a bundle that is run a second time. Its request may
// have changed since, and so may the host. Only b is changed, not the file.
func (b *bundle) revertEarlierEdits() error {
	if _, edited := b.imagePlan(); !edited {
		return nil
	}
	record, err := readRecord(b.dir)
	// In a pod, the nodes may have been there before, as its allocation.
	if err != nil || b.spec.Pod() != nil {
		return nil //nolint:nilerr // The new edits still replace the old where they meet.
	}
	if b.config, err = record.edits().Revert(b.config); err != nil {
		return fmt.Errorf("edit %s: %w", b.configPath(), err)
	}
	b.spec, b.reverted = request.Spec{}, true
	return json.Unmarshal(b.config, &b.spec)
}

func (b *bundle) imagePlan() (hookargs.Plan, bool) {
	return hookargs.PlanIn(b.spec.Hooks.Prestart) //nolint:staticcheck // Deprecated, but run by every runtime.
}

func (e Editor) edit(ctx context.Context, b *bundle) (*Edited, error) {
	settings, err := e.LoadSettings()
	if err != nil {
		return nil, err
	}
	p, err := makePlan(ctx, &b.spec, settings)
	if err != nil {
		return nil, err
	}
	for _, warning := range slices.Concat(p.reading.Denials, p.warnings()) {
		log.G(ctx).Warn(warning)
	}
	if p.reading.Request == nil {
		if p.reading.HasToolkitHook || b.reverted {
			err = b.write(edits.Edits{})
		}
		return nil, err
	}
	if err := p.addHooks(b.rootfs(), filepath.Join(b.dir, e.HookLog)); err != nil {
		return nil, err
	}
	// runc makes the container's nodes itself, so most work without.
	if err := p.edits.EnsureOnHost(); err != nil {
		log.G(ctx).WithError(err).Warn("the host lacks a GPU node or its /dev/char link, which user namespaces and systemd reloads need")
	}
	if err := p.explain().save(b.dir); err != nil {
		return nil, err
	}
	if err := b.write(p.edits); err != nil {
		return nil, err
	}
	return &Edited{editor: e, bundle: b, edits: p.edits}, nil
}

func (b *bundle) write(changes edits.Edits) error {
	config, err := changes.Apply(b.config)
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
