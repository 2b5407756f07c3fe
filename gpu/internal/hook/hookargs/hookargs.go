// Package hookargs is the wire format between the code that edits a spec and the hooks that
// the OCI runtime starts later. It does no I/O.
package hookargs

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"nvshim/gpu/internal/host/driver"
)

const (
	// Verb is the first argument that makes the shim binary act as the hook.
	Verb = "nvidia-prestart"
	// LimitVerb is the command of nvshim that sets GPU memory limits, as a second hook.
	LimitVerb = "nvidia-limit-memory"

	timeoutSeconds = 60
)

// Plan is everything that the hook needs to know. It is passed as the hook's arguments. A running
// shim calls whichever binary is installed at the time, so later releases must keep accepting
// these flags.
type Plan struct {
	// Rootfs is the absolute path of the container's root on the host.
	Rootfs string
	// FromBundle is set in a CDI file, whose one entry serves all containers. The hook then works
	// out Rootfs, Log, CoverParams and MountLabel from the bundle, and limits EGLMask and DRMLinks
	// to the nodes that the container has.
	FromBundle bool
	// Inside is like FromBundle, for a createContainer hook, which runs in the container's
	// namespaces. Only the CDI files of earlier releases have it.
	Inside bool
	// Log is a file or fifo for warnings. It is needed because runc discards the output of a hook
	// that succeeds.
	Log           string
	DriverVersion string
	// Files are the driver's files. Their Source is not passed to the hook, and their Content is
	// passed only if FillFolder is set.
	Files []driver.File
	// FillFolder is set if the driver's files are mounted one by one on a tmpfs. The hook must
	// then add the links and manifests that a view would have.
	FillFolder bool
	// CompatVeto says why the image's forward-compatibility libraries must not be
	// used. If it is empty, their version decides.
	CompatVeto string
	// CoverParams is set if the container has its own /proc. The hook then mounts a copy over the
	// module's params file, with the SELinux context MountLabel.
	CoverParams bool
	MountLabel  string
	// EGLMask is a hex number with a bit for each GPU's minor, or "" without graphics.
	EGLMask string
	// DRMLinks are the entries of /dev/dri/by-path, as name/node. They are only set
	// if the container's /dev is its own.
	DRMLinks []string
	// NamedManifests are the paths at which the container's environment expects manifests.
	NamedManifests []string
	// GroupNodes are the device nodes that need a group which the CDI file cannot add. The hook
	// gives the group's permissions to all users, on those that are in the container's own /dev.
	GroupNodes []string
	// ClaimedNodes are set in the CDI file of a DRA claim, and are the paths of all nodes of the
	// claim's devices. They tell the runtime that those nodes are not a device plugin's.
	ClaimedNodes []string
	// Claim is the UID of that claim. The hook marks the container as one of its holders.
	Claim string
	// KubeletDir is where a FromBundle hook finds a pod's allocation, unless that is the usual folder.
	KubeletDir string
}

func (p *Plan) texts() map[string]*string {
	return map[string]*string{
		"rootfs": &p.Rootfs, "log": &p.Log, "driver-version": &p.DriverVersion,
		"compat-veto": &p.CompatVeto, "mount-label": &p.MountLabel, "egl-mask": &p.EGLMask, "claim": &p.Claim, "kubelet-dir": &p.KubeletDir,
	}
}

func (p *Plan) switches() map[string]*bool {
	return map[string]*bool{"fill-folder": &p.FillFolder, "cover-params": &p.CoverParams, "from-bundle": &p.FromBundle, "inside": &p.Inside}
}

// Hook returns the spec entry that runs program as the hook, with this plan.
func (p Plan) Hook(program string) specs.Hook {
	var args []string
	for name, text := range p.texts() {
		if *text != "" {
			args = append(args, "-"+name+"="+*text)
		}
	}
	for name, on := range p.switches() {
		if *on {
			args = append(args, "-"+name)
		}
	}
	slices.Sort(args)
	for _, link := range p.DRMLinks {
		args = append(args, "-drm-link="+link)
	}
	for _, path := range p.NamedManifests {
		args = append(args, "-named-manifest="+path)
	}
	for _, path := range p.GroupNodes {
		args = append(args, "-group-node="+path)
	}
	for _, path := range p.ClaimedNodes {
		args = append(args, "-claimed-node="+path)
	}
	// A slash is a safe separator, because no file name contains one.
	for _, f := range p.Files {
		if f.Content != "" && p.FillFolder {
			args = append(args, "-manifest="+f.Name+"/"+f.Content)
		} else {
			args = append(args, "-"+string(f.Kind)+"="+strings.Join(f.Names(), "/"))
		}
	}
	return entry(program, Verb, args)
}

func entry(program, verb string, args []string) specs.Hook {
	return specs.Hook{
		Path: program,
		Args: append([]string{program, verb}, args...),
		// A hook whose Env is empty would inherit the runtime's environment.
		Env:     []string{"PATH=/nonexistent"},
		Timeout: new(timeoutSeconds),
	}
}

// IsOurs reports whether a spec entry came from this package.
func IsOurs(h specs.Hook) bool {
	return len(h.Args) > 1 && (h.Args[1] == Verb || h.Args[1] == LimitVerb)
}

// Parse reads the arguments after Verb.
func Parse(args []string) (Plan, error) {
	var p Plan
	flags := flag.NewFlagSet(Verb, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	for name, text := range p.texts() {
		flags.StringVar(text, name, "", "")
	}
	for name, on := range p.switches() {
		flags.BoolVar(on, name, false, "")
	}
	repeated := func(name string, add func(value string)) {
		flags.Func(name, "", func(value string) error {
			add(value)
			return nil
		})
	}
	repeated("drm-link", func(link string) { p.DRMLinks = append(p.DRMLinks, link) })
	repeated("named-manifest", func(path string) { p.NamedManifests = append(p.NamedManifests, path) })
	repeated("group-node", func(path string) { p.GroupNodes = append(p.GroupNodes, path) })
	repeated("claimed-node", func(path string) { p.ClaimedNodes = append(p.ClaimedNodes, path) })
	repeated("manifest", func(value string) {
		name, content, _ := strings.Cut(value, "/")
		p.Files = append(p.Files, driver.File{Kind: driver.Shared, Name: name, Content: content})
	})
	for _, kind := range driver.Kinds() {
		repeated(string(kind), func(value string) {
			names := strings.Split(value, "/")
			p.Files = append(p.Files, driver.File{Kind: kind, Name: names[0], Aliases: names[1:]})
		})
	}
	if err := flags.Parse(args); err != nil {
		return Plan{}, err
	}
	if (p.Rootfs == "" && !p.FromBundle && !p.Inside) || p.DriverVersion == "" || flags.NArg() > 0 {
		return Plan{}, errors.New("expected -rootfs, -driver-version and the driver's files")
	}
	return p, nil
}

// PlanIn finds our prestart hook among hooks, and returns its plan.
func PlanIn(hooks []specs.Hook) (Plan, bool) {
	for _, h := range hooks {
		if IsOurs(h) && h.Args[1] == Verb {
			plan, err := Parse(h.Args[2:])
			return plan, err == nil
		}
	}
	return Plan{}, false
}

// EGLMask returns the value of Plan.EGLMask for the GPUs with the given minors.
func EGLMask(minors []int) string {
	var mask uint64
	for _, minor := range minors {
		mask |= 1 << minor
	}
	return fmt.Sprintf("%#x", mask)
}
