package gpu

import (
	"context"
	"io"
	"path/filepath"
	"slices"

	"github.com/containerd/log"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/hook"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/request"
	"nvshim/internal/denial"
)

// HookVerb is the first argument with which runc calls this executable as a prestart hook. A
// program that uses Editor must then call RunHook.
const HookVerb = hookargs.Verb

// RunHook takes the arguments after HookVerb. The process must exit afterwards.
func RunHook(args []string, stdin io.Reader) error {
	return hook.Run(args, stdin)
}

// Editor edits bundles.
type Editor struct {
	// LoadSettings is called for a container that mentions GPUs, and for each container of a
	// pod. Its error stops only a container that mentions GPUs or was allocated some.
	LoadSettings func() (Settings, error)
	// HookLog names the file or fifo, relative to the bundle, that takes the hook's warnings.
	HookLog string
}

// Edited is a bundle that an Editor has dealt with.
type Edited struct {
	editor Editor
	bundle *bundle
	// granted is false if the container was given nothing. edits is empty then.
	granted bool
	edits   edits.Container
}

// Groups returns the groups that a process needs in order to open the container's devices. The
// first process gets them from the spec.
func (e *Edited) Groups() []uint32 {
	return e.edits.Groups
}

// UsesDriver reports whether the container has the driver or a GPU, whether from these edits,
// from CDI or from a device node in its spec.
func (e *Edited) UsesDriver() bool {
	nodes, _ := e.bundle.spec.GPUNodes()
	return e.granted || len(nodes) > 0
}

// Revise edits the bundle anew if something optional, such as a daemon's socket, has left the
// host since the first edit. It reports whether it did. Call it when the OCI runtime has failed
// to create the container.
func (e *Edited) Revise(ctx context.Context) bool {
	if host.AllExist(e.edits.Transient...) {
		return false
	}
	revised, err := e.editor.edit(ctx, e.bundle)
	if err != nil || !revised.granted {
		return false
	}
	*e = *revised
	return true
}

// Edit is Prepare, except that the result is nil for a container that is given nothing.
func (e Editor) Edit(ctx context.Context, dir string) (*Edited, error) {
	edited, err := e.Prepare(ctx, dir)
	if err != nil || !edited.granted {
		return nil, err
	}
	return edited, nil
}

// Prepare gives the container in the bundle at the given absolute path what it asks for and may
// have. If Prepare fails, config.json is left as it was. If the container gets nothing, the file
// only loses the hooks of NVIDIA's toolkit, the guard of a memory limit and the edits of an earlier run.
func (e Editor) Prepare(ctx context.Context, dir string) (*Edited, error) {
	b, err := readBundle(dir)
	if err != nil {
		return nil, err
	}
	if err := b.revertEarlierEdits(); err != nil {
		return nil, err
	}
	return e.edit(ctx, b)
}

func (e Editor) edit(ctx context.Context, b *bundle) (*Edited, error) {
	result, err := e.plan(ctx, b)
	if err != nil {
		return nil, err
	}
	edited := &Edited{editor: e, bundle: b, granted: result.Request != nil, edits: result.Edits}
	if !edited.granted && !b.reverted && len(b.spec.ToolkitHooks()) == 0 && !slices.ContainsFunc(b.spec.Mounts, request.IsGuard) {
		return edited, nil
	}
	// runc makes the container's nodes itself, so most containers work even if this fails.
	if err := host.ProvideNodes(result.Edits.AllNodes()); err != nil {
		log.G(ctx).WithError(err).Warn("the host lacks a GPU node or its /dev/char link, which user namespaces and systemd reloads need")
	}
	return edited, b.write(result.Edits)
}

// plan returns the complete edits. It logs their warnings, and records them in the bundle.
func (e Editor) plan(ctx context.Context, b *bundle) (pipeline.Result, error) {
	// A pod's allocation may have left no trace in the spec, as when the engine ignores CDI. So
	// every container of a pod goes through the pipeline.
	mentions := pipeline.Mentions(&b.spec)
	if pod, pause := b.spec.Pod(); !mentions && (pod == nil || pause) {
		return pipeline.Result{}, nil
	}
	settings, err := e.LoadSettings()
	if err != nil {
		// A mistake in the settings must not stop a pod that has no GPU. kubelet_dir is unknown
		// now, so look for an allocation in kubelet's default folder.
		if !mentions && len(Settings{}.pipeline().Container(&b.spec).Allocation.IDs) == 0 {
			err = nil
		}
		return pipeline.Result{}, err
	}
	result, err := settings.plan(ctx, &b.spec)
	if err != nil {
		return pipeline.Result{}, err
	}
	for _, warning := range slices.Concat(result.Denials, settings.warnings(result)) {
		log.G(ctx).Warn(warning)
	}
	reportDenials(ctx, &b.spec, result.Denials)
	if result.Request == nil {
		return result, nil
	}
	if err := addHooks(&result, b.rootfs(), filepath.Join(b.dir, e.HookLog)); err != nil {
		return pipeline.Result{}, err
	}
	return result, settings.explain(result).save(b.dir)
}

// reportDenials leaves a pod's denials for the installer, which makes events of them.
func reportDenials(ctx context.Context, spec *ocispec.Spec, messages []string) {
	pod, _ := spec.Pod()
	if len(messages) == 0 || pod == nil || pod.Name == "" {
		return
	}
	err := denial.Host.Add(denial.Denial{Namespace: pod.Namespace, Pod: pod.Name, PodUID: pod.UID, Container: pod.Container, Messages: messages})
	if err != nil {
		log.G(ctx).WithError(err).Warn("the pod gets no event for this denial")
	}
}
