package inventory

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/internal/problem"
)

const (
	inventoryFile    = "inventory.json"
	lockFile         = "probe.lock"
	lockPollInterval = 5 * time.Millisecond
)

var errTimeout = errors.New("probe timeout")

// Store is the host's inventory, shared by all shims and commands.
type Store struct {
	// Dir should not outlive a reboot.
	Dir    string
	Kernel kernel.Root
	// FindProbe returns the path of nvshim. It is only called if a probe is due.
	FindProbe func() (string, error)
	Locations driver.Locations
	// LoadModules lets the probe load the driver's kernel modules.
	LoadModules bool
	// Timeout bounds the check, the wait for another's probe and our own, together.
	Timeout time.Duration
}

// Current returns an inventory that is true now, and probes only if the stored
// one is not.
func (s Store) Current(ctx context.Context) (*Inventory, error) {
	return s.since(ctx, 0)
}

// Refresh returns the result of a probe that began after the call. Callers that
// wait together share one.
func (s Store) Refresh(ctx context.Context) (*Inventory, error) {
	return s.since(ctx, Now())
}

// Recent is Current, except that it also probes if the last probe is older than PartialLife.
func (s Store) Recent(ctx context.Context) (*Inventory, error) {
	return s.since(ctx, Now()-int64(PartialLife))
}

// since returns the result of a probe that began at the given time or later.
func (s Store) since(ctx context.Context, begun int64) (*Inventory, error) {
	asked := Now()
	return s.bounded(ctx, func(ctx context.Context) (*Inventory, error) {
		if inv, err := s.stored(ctx, begun, asked); inv != nil || err != nil {
			return inv, err
		}
		lock, err := s.lock(ctx)
		if err != nil {
			return nil, err
		}
		defer lock.Close()
		// Whoever held the lock has probably done the work.
		if inv, err := s.stored(ctx, begun, asked); inv != nil || err != nil {
			return inv, err
		}
		return s.probe(ctx, lock)
	})
}

func (s Store) bounded(ctx context.Context, work func(context.Context) (*Inventory, error)) (*Inventory, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.Timeout, errTimeout)
	defer cancel()
	inv, err := work(ctx)
	if errors.Is(err, errTimeout) {
		return nil, problem.Causef("the GPU probe did not finish within %s", s.Timeout).
			Remedyf("check that nvidia-smi answers, and if it is only slow, start nvidia-persistenced or raise the probe_timeout setting")
	}
	return inv, err
}

// stored returns the result of an earlier probe, or nil and nil if none serves a caller
// who asked at the given time.
func (s Store) stored(ctx context.Context, begun, asked int64) (*Inventory, error) {
	if inv, found := readCache[Inventory](s.Dir, inventoryFile); found && inv.Format == Format && inv.Begun >= begun {
		if holds, err := s.holds(ctx, &inv); err != nil {
			return nil, err
		} else if holds {
			return &inv, nil
		}
	}
	last, found := readCache[attempt](s.Dir, attemptFile)
	if !found || last.Begun < begun || !last.serves(s.job(), asked) {
		return nil, nil
	}
	if last.Inventory == nil {
		return nil, last.problem()
	}
	if holds, err := s.holds(ctx, last.Inventory); !holds {
		return nil, err
	}
	return last.Inventory, nil
}

// Holds reports whether the cheap facts behind an inventory are still true.
func (s Store) Holds(ctx context.Context, inv *Inventory) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	return s.holds(ctx, inv)
}

func (s Store) holds(ctx context.Context, inv *Inventory) (bool, error) {
	// A driver on a network filesystem can block even the check of its folders.
	holds := make(chan bool, 1)
	go func() { holds <- inv.Facts.hold(s.Kernel, s.Locations) }()
	select {
	case <-ctx.Done():
		return false, context.Cause(ctx)
	case stillTrue := <-holds:
		return stillTrue, nil
	}
}

// lock polls, because a blocking flock could not be given up.
func (s Store) lock(ctx context.Context) (*os.File, error) {
	var lock *os.File
	err := os.MkdirAll(s.Dir, 0o755)
	if err == nil {
		// Anyone who can open the file can hold the lock, hence the mode.
		lock, err = os.OpenFile(filepath.Join(s.Dir, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
	}
	if errors.Is(err, fs.ErrPermission) {
		return nil, problem.Causef("cannot probe the GPUs (%w)", err).Remedyf("run this as root")
	}
	if err != nil {
		return nil, problem.Causef("cannot probe the GPUs (%w)", err).Remedyf("make %s writable", s.Dir)
	}

	for {
		err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return lock, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) {
			lock.Close()
			return nil, fmt.Errorf("lock %s: %w", lock.Name(), err)
		}
		select {
		case <-ctx.Done():
			lock.Close()
			return nil, context.Cause(ctx)
		case <-time.After(lockPollInterval):
		}
	}
}

func (s Store) job() Job {
	return Job{Format: Format, Locations: s.Locations, LoadModules: s.LoadModules, Timeout: s.Timeout}
}

func (s Store) probe(ctx context.Context, lock *os.File) (*Inventory, error) {
	program, err := s.FindProbe()
	if err != nil {
		return nil, err
	}
	result := attempt{Job: s.job(), Begun: Now()}
	result.Inventory, err = runWorker(ctx, program, lock, result.Job)
	if err != nil {
		// A probe that this caller gave up on says nothing to those who have more time.
		if ctx.Err() != nil {
			return nil, err
		}
		result.failure = failureOf(err)
	}
	result.Ended = Now()
	if err := s.save(&result); err != nil {
		log.G(ctx).WithError(err).Warn("cannot store the GPU inventory, so the next start will probe again")
	}
	return result.Inventory, err
}

// save leaves a stored inventory in place if the probe failed: while its facts hold,
// containers can still start.
func (s Store) save(result *attempt) error {
	switch inv := result.Inventory; {
	case inv == nil:
		return writeCache(s.Dir, attemptFile, result)
	case inv.complete():
		return errors.Join(writeCache(s.Dir, inventoryFile, inv), os.RemoveAll(filepath.Join(s.Dir, attemptFile)))
	default:
		return errors.Join(os.RemoveAll(filepath.Join(s.Dir, inventoryFile)), writeCache(s.Dir, attemptFile, result))
	}
}
