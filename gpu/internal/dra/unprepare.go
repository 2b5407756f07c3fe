package dra

import (
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/containerd/log"

	"nvshim/gpu/internal/host/holders"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// Unprepare needs neither the driver nor a probe, and succeeds for a claim that is not prepared. If a
// container still has the claim, its devices stay occupied until that container has gone.
func (n *Node) Unprepare(uid string) error {
	if err := checkUID(uid); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	// With the file gone, the claim can get no further container.
	if err := removeIfPresent(n.cdiPath(uid)); err != nil {
		return err
	}
	held, err := holders.Find(n.config.Cgroups)
	if err != nil {
		return problem.Of(err).Remedyf("check --host-cgroups")
	}
	if held[uid] == "" {
		return n.forget(uid)
	}
	records, err := n.config.Records.Records()
	i := slices.IndexFunc(records, func(r claim.Record) bool { return r.UID == uid })
	if i < 0 {
		// A record that cannot be read has to stay too, and kubelet will ask again.
		return err
	}
	log.L.WithField("claim", records[i].String()).Infof("keeping the claim's devices until the container in the cgroup %s has ended", held[uid])
	records[i].Released, n.awaitsHolders = true, true
	return n.config.Records.Save(records[i])
}

// forget frees a claim's devices.
func (n *Node) forget(uid string) error {
	defer n.announce()
	return errors.Join(removeIfPresent(n.cdiPath(uid)), removeIfPresent(n.config.Records.Path(uid)))
}

func removeIfPresent(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// forgetReleased frees the devices of each released claim whose last container has gone. After an
// error the devices stay occupied, and the next call tries again.
func (n *Node) forgetReleased() {
	if !n.awaitsHolders {
		return
	}
	held, err := holders.Find(n.config.Cgroups)
	if err != nil {
		return
	}
	// The offer reports the records that cannot be read.
	records, _ := n.config.Records.Records()
	n.awaitsHolders = false
	for _, record := range records {
		if record.Released && (held[record.UID] != "" || n.forget(record.UID) != nil) {
			n.awaitsHolders = true
		}
	}
}

// Sweep forgets each claim of an earlier boot for which isGone is true. kubelet does not unprepare such
// a claim if it has lost its own state. A claim of this boot is left to kubelet.
func (n *Node) Sweep(isGone func(claim.Ref) bool) error {
	isOld := func(uid string) bool {
		records, _ := n.config.Records.Records()
		return slices.ContainsFunc(records, func(r claim.Record) bool { return r.UID == uid && r.BootID != n.bootID })
	}
	// The offer reports the records that cannot be read.
	records, _ := n.config.Records.Records()
	var errs []error
	for _, record := range records {
		if record.BootID == n.bootID || !isGone(record.Ref) {
			continue
		}
		n.mu.Lock()
		if isOld(record.UID) {
			errs = append(errs, n.forget(record.UID))
		}
		n.mu.Unlock()
	}
	return errors.Join(errs...)
}
