package setup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/dependents"
	"nvshim/cmd/internal/install"
	"nvshim/cmd/internal/systemd"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

const (
	runFolder = "/run/containerd-shim-nvidia"
	// cleanupInterval is the time between two looks at the containers that still need the programs.
	cleanupInterval = 5 * time.Second
)

// IsInstalled reports whether the host has the programs or the chart's settings. The programs are the
// first thing that an installation writes, and the last that a removal deletes.
func (w Wanted) IsInstalled() bool {
	return w.hasPrograms() || isOurs(config.Path)
}

func (w Wanted) hasPrograms() bool {
	_, err := os.Stat(w.binFolder())
	return !errors.Is(err, fs.ErrNotExist)
}

// checkSameFolder keeps a removal from overlooking programs that the chart has put elsewhere. An
// installation finds those in containerd's config.
func (r Request) checkSameFolder() error {
	if r.Action != Install && r.IsInstalled() && !r.hasPrograms() {
		return problem.Causef("the chart has installed the runtime on this node, but not in %s", r.Folder).Remedyf("give installer.hostFolder its earlier value")
	}
	return nil
}

func (r Request) listDependents(ctx context.Context, result *Result) error {
	// Any handler on such a node belongs to another installation.
	if !r.IsInstalled() {
		return nil
	}
	daemon, live, err := r.healthyContainerd(ctx)
	if err != nil {
		return err
	}
	containers, err := dependents.OfHandlers(ctx, daemon)
	if err == nil && isOurs(cdiUnit.path()) {
		var throughCDI []dependents.Container
		throughCDI, err = dependents.OfCDIFile()
		containers = append(containers, throughCDI...)
	}
	// The claims are read after the pods, so that a driver's pod that was not found cannot have added one since.
	claims, claimsErr := preparedClaims()
	result.Dependents = append(podNames(containers), claims...)
	result.NeedsDRADriver = len(claims) > 0 && r.DRA && slices.Contains(live.OurHandlers, containerd.HandlerName)
	return errors.Join(err, claimsErr)
}

// podNames names a container outside Kubernetes by its id.
func podNames(containers []dependents.Container) []string {
	var names []string
	for _, c := range containers {
		if c.PodName == "" {
			names = append(names, c.String())
		} else {
			names = append(names, c.PodNamespace+"/"+c.PodName)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Abridge joins the first few names, and counts the rest.
func Abridge(names []string) string {
	const shown = 10
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}

// remove does nothing if the result lists dependents.
func (r Request) remove(ctx context.Context, result *Result) error {
	if err := r.listDependents(ctx, result); err != nil || len(result.Dependents) > 0 || !r.IsInstalled() {
		return err
	}
	daemon, err := containerd.Find("", r.ContainerdConfig)
	if err != nil {
		return err
	}
	if err := removeDRALeftovers(daemon.KubeletRoot()); err != nil {
		return err
	}
	changes, err := install.Uninstall(ctx, daemon.Config, func(string) (containerd.Daemon, error) { return daemon, nil })
	if err != nil {
		return err
	}
	result.Notes = append(result.Notes, changes.Notes...)
	if len(changes.Changes) > 0 {
		err = r.switchConfig(ctx, daemon, changes, anyHealthy, result)
	} else {
		err = changes.Apply()
	}
	if err == nil && isOurs(cdiUnit.path()) {
		err = removeCDIUnit(ctx)
	}
	if err != nil {
		return err
	}
	if reason := r.whyProgramsStay(); reason != "" {
		result.note("%s deletes the programs and their settings later, because %s", cleanupUnit, reason)
		return cleanupUnit.enable(ctx, r.cleanupUnitText(), false)
	}
	if err := cleanupUnit.remove(ctx); err != nil {
		return err
	}
	return r.deleteFiles(ctx)
}

// removeCDIUnit deletes the unit last, because only the unit shows that the CDI file is the chart's.
func removeCDIUnit(ctx context.Context) error {
	if err := systemd.Control(ctx, "stop", string(cdiUnit)); err != nil {
		return err
	}
	if err := os.RemoveAll(install.CDIFile); err != nil {
		return err
	}
	return cdiUnit.delete(ctx)
}

// whyProgramsStay returns "" if nothing needs the programs. While our handler was the default, pods
// without GPUs started under our shim too. containerd would lose them at its next restart if the shim were gone.
func (w Wanted) whyProgramsStay() string {
	if install.HasChangedHost() {
		return "an engine's config still names them"
	}
	containers, err := dependents.OfPrograms(w.binFolder())
	switch {
	case err != nil:
		return "it is unknown who needs them: " + err.Error()
	case len(containers) > 0:
		return "these still run under the shim: " + Abridge(podNames(containers))
	default:
		return ""
	}
}

// deleteFiles deletes the programs last, so that a run that is killed can be repeated.
func (w Wanted) deleteFiles(ctx context.Context) error {
	err := removeIfOurs(config.Path)
	_ = unix.Rmdir(filepath.Dir(config.Path))
	// A package that was installed since then uses the same folders.
	if program.Find(containerd.ShimName) == "" {
		err = errors.Join(err, os.RemoveAll(stateFolder), os.RemoveAll(runFolder))
	}
	if err != nil {
		return err
	}
	if err := cleanupUnit.delete(ctx); err != nil {
		return err
	}
	err = os.RemoveAll(w.binFolder())
	_ = unix.Rmdir(w.Folder)
	return err
}

// CleanUp finishes a removal. It waits until nothing needs the programs in the folder, and deletes them.
func CleanUp(ctx context.Context, folder string) error {
	w := Wanted{Folder: folder}
	for ctx.Err() == nil {
		if w.whyProgramsStay() == "" {
			if done, err := w.cleanUpIfIdle(ctx); done || err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(cleanupInterval):
		}
	}
	return nil
}

// cleanUpIfIdle does not wait for the lock, because an installer that holds it may be waiting for this process to stop.
func (w Wanted) cleanUpIfIdle(ctx context.Context) (done bool, err error) {
	lock, err := lockHost(unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	defer lock.Close()
	if w.whyProgramsStay() != "" {
		return false, nil
	}
	return true, w.deleteFiles(ctx)
}
