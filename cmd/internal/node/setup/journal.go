package setup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"time"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/install"
	"nvshim/cmd/internal/systemd"
	"nvshim/internal/problem"
)

const (
	stateFolder   = "/var/lib/containerd-shim-nvidia"
	journalPath   = stateFolder + "/switch.json"
	journalFormat = 1
)

// journal describes a switch of containerd's config that is under way or has failed.
type journal struct {
	Format int `json:"format"`
	// Backup is nil once containerd runs with its old config again.
	Backup *install.Backup `json:"backup,omitempty"`
	// Program, Config and Unit are stored, because they cannot be found while containerd is down.
	Program string `json:"program"`
	Config  string `json:"config"`
	Unit    string `json:"unit"`
	// Failure is set if containerd has rejected the config in the given Attempt at the given Action.
	Failure string `json:"failure,omitempty"`
	Attempt string `json:"attempt"`
	Action  Action `json:"action"`
}

// readJournal returns the zero value if there is none.
func readJournal() (j journal, err error) {
	content, err := os.ReadFile(journalPath)
	if errors.Is(err, fs.ErrNotExist) {
		return j, nil
	}
	if err == nil && (json.Unmarshal(content, &j) != nil || j.Format != journalFormat) {
		err = problem.Causef("%s is damaged or from a newer release", journalPath).Remedyf("check containerd's config with nvshim doctor, and remove the file")
	}
	return j, err
}

func (j journal) save() error {
	content, err := json.Marshal(j)
	if err == nil {
		// Only root may read the backup, because containerd's config may hold registry passwords.
		_, err = writeFile(journalPath, string(content), 0o600)
	}
	return err
}

// liveCheck fails if the running containerd is not yet as it should be.
type liveCheck func(containerd.Live) error

func anyHealthy(containerd.Live) error { return nil }

// switchConfig makes the changes, and restarts containerd. If containerd then fails the check, it
// gets its old config back.
func (r Request) switchConfig(ctx context.Context, daemon containerd.Daemon, changes *install.ChangeSet, check liveCheck, result *Result) error {
	earlier, err := readJournal()
	if err != nil {
		return err
	}
	// Each further try would take containerd down again.
	if earlier.Failure != "" && earlier.Attempt == r.Attempt && earlier.Action == r.Action {
		return rejection(earlier)
	}
	backup, err := changes.Backup()
	if err != nil {
		return err
	}
	j := journal{Format: journalFormat, Backup: &backup, Program: daemon.Program, Config: daemon.Config, Unit: daemon.Unit(), Attempt: r.Attempt, Action: r.Action}
	if err := j.save(); err != nil {
		return err
	}
	if err := changes.Apply(); err != nil {
		// containerd has not read any of this, so it needs no restart.
		return errors.Join(err, backup.Restore(), os.Remove(journalPath))
	}
	for _, change := range changes.Changes {
		result.note("%s: %s", change.Action, change.Path)
	}
	err = r.restart(ctx, j, check, result)
	switch {
	case err == nil:
		return os.Remove(journalPath)
	case ctx.Err() != nil:
		// The node is shutting down, which says nothing about the config.
		return err
	}
	j.Failure = err.Error()
	return cmp.Or(j.save(), r.undo(ctx, j, result), rejection(j))
}

func rejection(j journal) error {
	return problem.Causef("%s did not come back healthy with the new config (%s), so it has its old config again", j.Unit, j.Failure).
		Remedyf("read journalctl --unit %s on the node, and delete this node's installer pod to try again", j.Unit)
}

// undoInterruptedSwitch brings the node back to where a switch began, if that was killed halfway.
func (r Request) undoInterruptedSwitch(ctx context.Context, result *Result) error {
	j, err := readJournal()
	if err != nil || j.Backup == nil {
		return err
	}
	return r.undo(ctx, j, result)
}

func (r Request) undo(ctx context.Context, j journal, result *Result) error {
	err := j.Backup.Restore()
	if err == nil {
		result.note("restored the config that %s had before", j.Unit)
		err = r.restart(ctx, j, anyHealthy, result)
	}
	if err != nil {
		return problem.Causef("%s does not serve, even with the config that it had before (%w)", j.Unit, err).Remedyf("read journalctl --unit %s on the node", j.Unit)
	}
	if j.Failure == "" {
		return os.Remove(journalPath)
	}
	j.Backup = nil
	return j.save()
}

// restart returns when containerd has started anew and passes the check.
func (r Request) restart(ctx context.Context, j journal, check liveCheck, result *Result) error {
	ctx, cancel := context.WithTimeout(ctx, r.RestartTimeout)
	defer cancel()
	result.note("restarting %s", j.Unit)
	// systemd refuses to start a unit that has just failed several times.
	_ = systemd.Control(ctx, "reset-failed", j.Unit)
	if err := systemd.Control(ctx, "restart", j.Unit); err != nil {
		return err
	}
	_, err := awaitLive(ctx, j.Program, j.Config, check)
	return err
}

// awaitLive asks containerd until it serves and passes the check, or ctx ends.
func awaitLive(ctx context.Context, program, config string, check liveCheck) (containerd.Live, error) {
	var reason error
	for {
		var live containerd.Live
		daemon, err := containerd.Find(program, config)
		if err == nil {
			live, err = daemon.Serving(ctx)
		}
		if err == nil {
			// A daemon that serves has read its config, so waiting would not change the answer.
			return live, check(live)
		}
		if ctx.Err() == nil {
			reason = err
		}
		select {
		case <-ctx.Done():
			return live, cmp.Or(reason, err)
		case <-time.After(500 * time.Millisecond):
		}
	}
}
