package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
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

// Store is one user's inventory, shared by all of that user's shims and commands.
type Store struct {
	// Dir holds the stored files. It should be emptied by a reboot. If Dir is "", nothing is stored.
	Dir string
	// RootsDir is set for an ordinary user, who reads root's inventory too, but never changes it.
	RootsDir string
	Kernel   kernel.Root
	// FindProbe returns the path of nvshim. It is called only if a probe has to run.
	FindProbe func() (string, error)
	Locations driver.Locations
	// LoadModules lets the probe load the driver's kernel modules.
	LoadModules bool
	// Timeout limits the total time spent checking the facts, waiting for another process's probe
	// and running our own.
	Timeout time.Duration
}

// Current returns an up-to-date inventory. It probes only if the stored one is out of date.
func (s Store) Current(ctx context.Context) (*Inventory, error) {
	return s.since(ctx, 0)
}

// Refresh returns the result of a probe that began after the call. Callers that wait at the same
// time share one probe.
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
	ctx, cancel := context.WithTimeoutCause(ctx, s.Timeout, errTimeout)
	defer cancel()
	inv, err := s.storedOrProbed(ctx, begun, asked)
	if errors.Is(err, errTimeout) {
		return nil, problem.Causef("the GPU probe did not finish within %s", s.Timeout).
			Remedyf("check that nvidia-smi answers, and if it is only slow, start nvidia-persistenced or raise the probe_timeout setting")
	}
	return inv, err
}

func (s Store) storedOrProbed(ctx context.Context, begun, asked int64) (*Inventory, error) {
	inv, err := s.stored(ctx, begun, asked)
	if inv != nil || err != nil {
		return inv, err
	}
	if s.Dir == "" {
		return s.probe(ctx, nil)
	}
	lock, err := s.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	// If another process held the lock, it has probably just stored the result of its probe.
	inv, err = s.stored(ctx, begun, asked)
	if inv != nil || err != nil {
		return inv, err
	}
	return s.probe(ctx, lock)
}

// stored returns the result of an earlier probe that began no earlier than begun, and that is
// valid for a caller that asked at the time asked. If there is none, both results are nil.
func (s Store) stored(ctx context.Context, begun, asked int64) (*Inventory, error) {
	for _, inv := range s.completeSince(begun) {
		holds, err := s.holds(ctx, inv)
		if err != nil {
			return nil, err
		}
		if holds {
			return inv, nil
		}
	}
	last, found := readCache[attempt](s.Dir, attemptFile)
	if !found || last.Begun < begun || !last.serves(s.job(), asked) {
		return nil, nil
	}
	if last.Inventory == nil {
		return nil, last.problem()
	}
	holds, err := s.holds(ctx, last.Inventory)
	if !holds {
		return nil, err
	}
	return last.Inventory, nil
}

// completeSince returns the complete inventories whose probe began no earlier than begun, with the
// newest first.
func (s Store) completeSince(begun int64) []*Inventory {
	var all []*Inventory
	for _, dir := range []string{s.Dir, s.RootsDir} {
		inv, found := readCache[Inventory](dir, inventoryFile)
		if found && inv.Format == Format && inv.Begun >= begun {
			all = append(all, &inv)
		}
	}
	slices.SortFunc(all, func(a, b *Inventory) int { return cmp.Compare(b.Begun, a.Begun) })
	return all
}

// Holds reports whether an inventory's facts are still true. It never probes.
func (s Store) Holds(ctx context.Context, inv *Inventory) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	return s.holds(ctx, inv)
}

func (s Store) holds(ctx context.Context, inv *Inventory) (bool, error) {
	// If the driver is on a network filesystem, even a stat of its folders can block. The check
	// runs in a goroutine so that the caller can time out.
	holds := make(chan bool, 1)
	go func() { holds <- inv.Facts.hold(s.Kernel, s.Locations) }()
	select {
	case <-ctx.Done():
		return false, context.Cause(ctx)
	case stillTrue := <-holds:
		return stillTrue, nil
	}
}

// lock takes the probe lock. It polls, because a blocking flock cannot be cancelled.
func (s Store) lock(ctx context.Context) (*os.File, error) {
	var lock *os.File
	err := os.MkdirAll(s.Dir, 0o755)
	if err == nil {
		// Anyone who can open the file can hold the lock, so only its owner may open it.
		lock, err = os.OpenFile(filepath.Join(s.Dir, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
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

// probe runs a probe and stores its result. lock is nil if there is no Dir.
func (s Store) probe(ctx context.Context, lock *os.File) (*Inventory, error) {
	program, err := s.FindProbe()
	if err != nil {
		return nil, err
	}
	result := attempt{Job: s.job(), Begun: Now()}
	result.Inventory, err = runWorker(ctx, program, lock, result.Job)
	if err != nil {
		// Do not store this caller's timeout or cancellation. Other callers may have more time.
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

// save stores the result of a probe. If the probe failed, the stored inventory stays in place, so
// that containers can still start while its facts hold.
func (s Store) save(result *attempt) error {
	switch inv := result.Inventory; {
	case s.Dir == "":
		return nil
	case inv == nil:
		return writeCache(s.Dir, attemptFile, result)
	case inv.complete():
		return errors.Join(writeCache(s.Dir, inventoryFile, inv), os.RemoveAll(filepath.Join(s.Dir, attemptFile)))
	default:
		return errors.Join(os.RemoveAll(filepath.Join(s.Dir, inventoryFile)), writeCache(s.Dir, attemptFile, result))
	}
}
