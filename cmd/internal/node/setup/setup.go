// Package setup puts the runtime on a node and takes it off again, for the installer's pod.
//
// The pod has systemd run each Request on the host, as a unit of its own. So the work goes on if
// the restart of containerd takes the pod with it, and a config that fails is put back although
// no container can start. Every step can be repeated, and the one that cannot be made atomic, the
// switch of containerd's config, keeps a journal.
package setup

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/moby/sys/atomicwriter"

	"nvshim/internal/problem"
)

// PluginConfigFolder holds the device plugin's config. The plugin's pod cannot start without that folder.
const PluginConfigFolder = stateFolder + "/plugin-config"

// Action is what a Request asks for.
type Action string

const (
	// Install makes the node match the Request.
	Install Action = "install"
	// Preview says what Install would do to containerd's config and to the running pods.
	Preview Action = "preview"
	// ListDependents lists the pods and claims that keep Remove from starting.
	ListDependents Action = "list-dependents"
	// Remove undoes Install, unless a pod depends on the handler or holds a claim.
	Remove Action = "remove"
)

// Wanted is what the chart's values say about a node.
type Wanted struct {
	// Folder is the host's folder for the programs. They go into its subfolder bin.
	Folder string
	// Settings is the text of the settings file.
	Settings string
	// Default makes our handler the default. Without it, the device plugin's pods need a CDI file.
	Default bool
	// DRA prepares the node for the DRA driver, which writes a CDI file for each claim.
	DRA bool
	// ReplaceToolkit allows replacing the handlers that lead to NVIDIA's toolkit.
	ReplaceToolkit bool
	// ContainerdConfig is needed only on a node with several containerd daemons.
	ContainerdConfig string
	// RestartTimeout is how long containerd may take to serve again.
	RestartTimeout time.Duration
}

// Request is one task for the host. The pod and the host's side are always of the same release,
// so this is no stored format.
type Request struct {
	Wanted
	Action Action
	// Attempt is the pod's UID. Each pod tries a config or a shim only once if that fails.
	Attempt string
	// MayLoadDriver allows a probe while the kernel module is not loaded. Without it, a probe could
	// load the module in the middle of a driver upgrade.
	MayLoadDriver bool
	// IsRepeat is set if this pod has installed the runtime already.
	IsRepeat bool
	// PluginUsesCDI is set once the device plugin has a config with a CDI strategy.
	PluginUsesCDI bool
}

// Result is the answer to a Request.
type Result struct {
	// Failure is empty if the action succeeded.
	Failure string
	// Notes are for the log.
	Notes []string
	// Lacks is set if containerd is known to run without our handler.
	Lacks bool
	// IsReadyForPlugin is set if the device plugin may use the strategy that Wanted.Default calls for.
	// AwaitsPlugin is set if the installation cannot go on until it does.
	IsReadyForPlugin, AwaitsPlugin bool
	// NoDriver says why there was no probe that succeeded, if the driver is not loaded.
	NoDriver string
	// Socket and Config are the paths of containerd's socket and config file.
	Socket, Config string
	// Dependents are the pods that need the handler, as namespace/name, and the prepared claims.
	Dependents []string
	// NeedsDRADriver is set if some of the Dependents are claims, and the chart's driver could run to release them.
	NeedsDRADriver bool
}

func (r *Result) note(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

// Serve is the host's side of Send. It carries out the request in the file, and replaces that file
// with the result.
func Serve(ctx context.Context, path string) error {
	lock, err := lockHost(0)
	if err != nil {
		return err
	}
	defer lock.Close()
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var request Request
	if err := json.Unmarshal(content, &request); err != nil {
		return err
	}
	var result Result
	if err := request.run(ctx, &result); err != nil {
		result.Failure = err.Error()
	}
	content, err = json.Marshal(result)
	if err != nil {
		return err
	}
	return atomicwriter.WriteFile(path, content, 0o600)
}

func (r Request) run(ctx context.Context, result *Result) error {
	if r.Action == Preview {
		return r.preview(ctx, result)
	}
	if err := r.checkSameFolder(); err != nil {
		return err
	}
	if err := r.undoInterruptedSwitch(ctx, result); err != nil {
		return err
	}
	switch r.Action {
	case Install:
		return r.install(ctx, result)
	case ListDependents:
		return r.listDependents(ctx, result)
	case Remove:
		return r.remove(ctx, result)
	default:
		return problem.Causef("%q is not an action", r.Action).Remedyf("let the installer run this command")
	}
}
