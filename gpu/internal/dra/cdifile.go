package dra

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/log"
	"github.com/moby/sys/atomicwriter"
	"tags.cncf.io/container-device-interface/pkg/parser"
	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"nvshim/gpu/internal/edits"
	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/driver"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/render/cdifile"
	"nvshim/gpu/internal/request"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

const (
	cdiKind       = "k8s." + claim.Driver + "/claim"
	cdiFilePrefix = "nvshim-claim-"
)

// checkUID keeps a UID from leading out of the folders. A name that is valid in CDI has no slash.
func checkUID(uid string) error {
	if err := parser.ValidateDeviceName(uid); err != nil {
		return problem.Causef("%.80q is not the UID of a claim (%w)", uid, err)
	}
	return nil
}

func (n *Node) cdiPath(uid string) string {
	return filepath.Join(n.config.CDIFolder, cdiFilePrefix+uid+".json")
}

// claimFile is a claim's CDI file.
type claimFile struct {
	spec cdispec.Spec
	// names has the qualified name of each holding's device.
	names    []string
	nodes    []host.Node
	warnings []string
}

// render describes a record's devices as they are now. The file has to do the whole job, because the
// claim's pod may run under any runtime.
func (n *Node) render(record claim.Record) (claimFile, error) {
	var file claimFile
	var devices []cdifile.ClaimedDevice
	// Nothing tells a CDI file which capabilities a container wants, so it gives them all.
	req := request.Request{Source: "the claim " + record.String(), Capabilities: "all"}
	for _, h := range record.Holdings {
		e, err := n.find(h.Device, h.GPU)
		if err != nil {
			return claimFile{}, err
		}
		d := cdifile.ClaimedDevice{Name: record.UID + "-" + h.Device, UUID: e.source.UUID()}
		// Several requests of a claim can have shares of one device, and go to different containers.
		if h.ShareID != "" {
			d.Name += "-" + h.ShareID
		}
		if h.Limited {
			share := hookargs.Share{ID: record.UID + "/" + h.ShareID, UUID: d.UUID, Bytes: h.ShareBytes}
			d.Hook = new(hookargs.ShareHook(filepath.Join(n.config.Programs, "nvshim"), n.onHost.Driver.Library(driver.NVML), share))
		}
		devices, req.IDs, file.names = append(devices, d), append(req.IDs, d.UUID), append(file.names, cdiKind+"="+d.Name)
	}

	settings := n.state.Settings
	// A file cannot follow a socket that comes and goes, and a stale mount fails the start.
	settings.Edits.OmittedSockets = edits.Daemons()
	granted, all, err := pipeline.Pipeline{Root: n.config.Root, Grant: settings.Grant, Edits: settings.Edits}.ForRequest(req, n.onHost)
	if err != nil {
		return claimFile{}, err
	}
	all.Image.Claim = record.UID
	file.nodes, file.warnings = all.AllNodes(), slices.Concat(granted.Warnings, all.Warnings)
	file.spec, err = cdifile.RenderClaim(all, cdiKind, filepath.Join(n.config.Programs, "containerd-shim-nvidia-v2"), devices)
	return file, err
}

// write replaces the claim's CDI file atomically, unless it has this content already.
func (n *Node) write(record claim.Record, file claimFile) error {
	content, err := json.Marshal(file.spec)
	if err != nil {
		return err
	}
	// A pod cannot reach the host's /dev. The shim has made the nodes there when it started this pod.
	if n.config.HostState == "" {
		if err := host.EnsureNodes(n.config.Root, file.nodes); err != nil {
			return err
		}
	}
	path := n.cdiPath(record.UID)
	if present, _ := os.ReadFile(path); slices.Equal(present, content) {
		return nil
	}
	for _, warning := range file.warnings {
		log.L.WithField("claim", record.String()).Warn(warning)
	}
	err = os.MkdirAll(n.config.CDIFolder, 0o755)
	if err == nil {
		err = atomicwriter.WriteFile(path, content, 0o644)
	}
	if err != nil {
		return problem.Causef("cannot write %s (%w)", path, err).Remedyf("make room in that folder")
	}
	return nil
}

// rewriteCDIFiles keeps the files of this boot's claims true. kubelet does not prepare a claim again
// when one of its containers restarts. A file that cannot be made true is removed, so that such a
// restart fails, and does not open the device that has taken over the numbers.
func (n *Node) rewriteCDIFiles() {
	// The offer reports the records that cannot be read.
	records, _ := n.config.Records.Records()
	for _, record := range records {
		if record.BootID != n.bootID || record.Released {
			continue
		}
		file, err := n.render(record)
		if err == nil {
			err = n.write(record, file)
		}
		if err == nil {
			continue
		}
		if removeErr := os.Remove(n.cdiPath(record.UID)); !errors.Is(removeErr, fs.ErrNotExist) {
			log.L.WithField("claim", record.String()).WithError(errors.Join(err, removeErr)).Warn("the claim's containers cannot start for now")
		}
	}
}
