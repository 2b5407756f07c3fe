package install

import (
	"context"
	"maps"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
)

// Survey is what containerd's config means, with and without our edits.
type Survey struct {
	// Next is the config with which containerd will next start, and Base is the same without our edits.
	Next, Base containerd.Effective
	Version    containerd.Version
	// IsTemporary means that our edits are in a file that the host will overwrite when it boots.
	IsTemporary bool

	// current and originals are the candidate files, with and without our edits.
	current, originals contents
}

// SurveyOf reads the daemon's config. It changes nothing.
func SurveyOf(ctx context.Context, daemon containerd.Daemon) (Survey, error) {
	t, err := newTarget(ctx, daemon, false)
	if err != nil {
		return Survey{}, err
	}
	// If the state is unreadable, the marks in the files still show our edits.
	stored, _ := loadState(statePath)
	return t.survey(ctx, stored)
}

func (t target) survey(ctx context.Context, stored state) (s Survey, err error) {
	s.Version, s.IsTemporary = t.version, t.editsGenerated
	s.current, s.originals, err = stored.read(t.candidateFiles())
	if err != nil {
		return s, err
	}
	s.Next, err = t.effective(ctx, s.current)
	if err != nil {
		return s, problem.Causef("containerd cannot use %s as it is (%w)", t.daemon.Config, err).Remedyf("repair that first")
	}
	s.Base = s.Next
	if !maps.EqualFunc(s.current, s.originals, sameContent) {
		// If the operator's later edits are valid only together with ours, there is nothing to compare with.
		if base, err := t.effective(ctx, s.originals); err == nil {
			s.Base = base
		}
	}
	return s, nil
}

// SameForKubelet fails if our edits change what containerd tells kubelet.
func (s Survey) SameForKubelet() error {
	return containerd.SameForKubelet(s.Version, s.Base, s.Next)
}

// ourHandlers returns the names of the handlers that our edits define.
func (s Survey) ourHandlers() []string {
	names, base := []string{handlerName}, s.Base.Handlers()
	for name, handler := range s.Next.Handlers() {
		if name != handlerName && handler.RunsOurShim() && !base[name].IsOurs() {
			names = append(names, name)
		}
	}
	return names
}
