//go:build integration

package integration

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

func TestTheChartsCleanUpKeepsItsUnitUntilEverythingElseIsGone(t *testing.T) {
	onPlainHost(t, func(h *host) {
		const (
			marker   = "# Written by the Helm chart nvshim. Change the chart's values, and not this file.\n"
			unit     = "/etc/systemd/system/nvshim-cleanup.service"
			settings = "/etc/containerd-shim-nvidia"
			program  = "/opt/nvshim/bin/nvshim"
		)
		h.write(unit, marker)
		h.write(program, "")
		h.NoError(errors.Join(os.MkdirAll("/run/systemd/system", 0o755), sandbox.Mount("tmpfs", settings, "tmpfs", 0, "")))
		h.configure(marker)
		cleanUp := func(systemctl string) error {
			h.write("/usr/local/bin/systemctl", "#!/bin/sh\n"+systemctl+"\n")
			_, err := shell.Run("nvshim", "node", "clean-up", "/opt/nvshim")
			return err
		}

		h.NoError(unix.Mount("", settings, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		h.ErrorContains(cleanUp("true"), "read-only file system")
		h.FileExists(unit, "nothing would delete the settings after a reboot")
		h.NoError(unix.Mount("", settings, "", unix.MS_REMOUNT, ""))

		h.ErrorContains(cleanUp("false"), "systemctl disable")
		h.FileExists(unit, "its link would dangle")
		h.FileExists(program)

		h.NoError(cleanUp("true"))
		for _, path := range []string{unit, settings + "/config.toml", program} {
			h.NoFileExists(path)
		}
	})
}
