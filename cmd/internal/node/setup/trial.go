package setup

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
)

// A shim that cannot start pods must never stay in place. As the default, it would also keep a
// repaired installer from starting, and only a shell on each node could help.

// trial starts a pod under our handler, and returns the reason if that fails.
type trial func(containerd.Live) error

// prepareTrial first starts a pod on the unchanged node. If even that fails, it returns a trial that
// always passes: a later failure would prove nothing, and might hold back the release that repairs the node.
func (r Request) prepareTrial(ctx context.Context, before containerd.Live, result *Result) trial {
	if err := before.TryPod(ctx, "", r.Attempt); err != nil {
		result.note("the shim goes untried, because no trial pod starts on this node as it is: %v", err)
		return func(containerd.Live) error { return nil }
	}
	return func(live containerd.Live) error { return live.TryPod(ctx, containerd.HandlerName, r.Attempt) }
}

// upgradePrograms installs the staged programs, and puts the old ones back if no pod starts under them.
func (r Request) upgradePrograms(ctx context.Context, staged string, live containerd.Live, result *Result) error {
	if !slices.Contains(live.OurHandlers, containerd.HandlerName) {
		// The switch of containerd's config has a trial of its own.
		return r.movePrograms(staged)
	}
	// Each further try would fail the pods that start during it.
	verdict := filepath.Join(exchangeFolder, r.Attempt+".failed")
	if reason, err := os.ReadFile(verdict); err == nil {
		return brokenShim(string(reason))
	}
	try := r.prepareTrial(ctx, live, result)
	kept := filepath.Join(staged, "previous")
	if err := r.linkPrograms(kept); err != nil {
		return err
	}
	if err := r.movePrograms(staged); err != nil {
		return err
	}
	if err := try(live); err != nil {
		return errors.Join(brokenShim(err.Error()), r.movePrograms(kept), os.WriteFile(verdict, []byte(err.Error()), 0o600))
	}
	return nil
}

func brokenShim(reason string) error {
	return problem.Causef("no pod starts under the image's shim (%.500s), so the node keeps its old programs", reason).
		Remedyf("roll back, or delete this node's installer pod to try again")
}
