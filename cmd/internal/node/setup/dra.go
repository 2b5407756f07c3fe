package setup

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/cmd/internal/containerd"
	"nvshim/gpu/deviceplugin"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// claimCDIFolder is the host's folder that the chart gives the DRA driver for its CDI files.
const claimCDIFolder = "/var/run/cdi"

// checkClaimsReachPods fails unless containerd would apply the DRA driver's CDI files.
func checkClaimsReachPods(live containerd.Live, config containerd.Effective) error {
	if !live.CDIEnabled {
		return problem.Causef("containerd has CDI turned off, so pods with claims would get no GPU").
			Remedyf("set enable_cdi in containerd 1.7 or later, or set dra.enabled=false")
	}
	isDriversFolder := func(folder string) bool {
		return "/var"+strings.TrimPrefix(filepath.Clean(folder), "/var") == claimCDIFolder
	}
	// The table that holds this setting differs between versions of containerd.
	for key, value := range config {
		var folders []string
		if strings.HasSuffix(key, " cdi_spec_dirs") && json.Unmarshal([]byte(value), &folders) == nil && !slices.ContainsFunc(folders, isDriversFolder) {
			return problem.Causef("containerd's cdi_spec_dirs leaves out %s, so pods with claims could not start", claimCDIFolder).
				Remedyf("add that folder to the setting, and restart containerd")
		}
	}
	return nil
}

// preparedClaims names the claims that kubelet has yet to hand back to the DRA driver. Their pods
// cannot end without the driver, whether or not they have a running container.
func preparedClaims() ([]string, error) {
	records, err := claim.Folder(deviceplugin.DefaultHealthFile).Records()
	var names []string
	for _, record := range records {
		names = append(names, fmt.Sprintf("claim %.63s/%.253s", record.Namespace, record.Name))
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

// removeDRALeftovers deletes what the DRA driver leaves behind if it is killed. No claim may be prepared.
func removeDRALeftovers(kubeletRoot string) error {
	var errs []error
	// The leading wildcard matches a file that was being written.
	files, _ := filepath.Glob(claimCDIFolder + "/*nvshim-claim-*")
	for _, file := range files {
		errs = append(errs, os.RemoveAll(file))
	}
	folder := filepath.Join(kubeletRoot, "plugins", claim.Driver)
	serving, _ := filepath.Glob(folder + "/*.sock")
	registering, _ := filepath.Glob(filepath.Join(kubeletRoot, "plugins_registry", claim.Driver+"-*.sock"))
	for _, socket := range slices.Concat(serving, registering) {
		// NVIDIA's driver uses the same paths, so a socket that answers stays, and so does any other file.
		conn, err := net.Dial("unix", socket)
		if err == nil {
			_ = conn.Close()
		} else if errors.Is(err, unix.ECONNREFUSED) {
			errs = append(errs, os.RemoveAll(socket))
		}
	}
	_ = unix.Rmdir(folder)
	return errors.Join(errs...)
}
