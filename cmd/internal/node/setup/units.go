package setup

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"nvshim/cmd/internal/install"
	"nvshim/cmd/internal/systemd"
)

// unit is the name of a systemd service that the installer writes.
type unit string

const (
	cdiUnit     unit = install.CDIUnit
	cleanupUnit unit = "nvshim-cleanup.service"
)

// cdiUnitText does what the packages' unit of that name does. It runs on the host, and not in the
// pod, because the file has to be back after a reboot before any pod starts.
func (w Wanted) cdiUnitText() string {
	return fmt.Sprintf(`[Unit]
Description=Keep the CDI file for NVIDIA GPUs current
Before=containerd.service

[Service]
ExecStartPre=-%[1]s cdi generate --output %[2]s
ExecStart=%[1]s cdi generate --watch --output %[2]s
Restart=always
RestartSec=5
NoNewPrivileges=yes
`, filepath.Join(w.binFolder(), nvshimName), install.CDIFile)
}

func (w Wanted) cleanupUnitText() string {
	return fmt.Sprintf(`[Unit]
Description=Delete nvshim when no container needs it any more

[Service]
ExecStart=%s node clean-up %s
Restart=on-failure
RestartSec=1min
`, filepath.Join(w.binFolder(), nvshimName), w.Folder)
}

func (u unit) path() string {
	return "/etc/systemd/system/" + string(u)
}

// enable writes the unit, and has it run now and after each boot. If restart is set, a unit that is
// running already starts anew.
func (u unit) enable(ctx context.Context, text string, restart bool) error {
	changed, err := writeFile(u.path(), marker+text+"\n[Install]\nWantedBy=multi-user.target\n", 0o644)
	// Enabling reloads systemd, which can cost other runtimes' containers their GPUs. So it is not repeated.
	if err == nil && (changed || !systemd.IsEnabled(string(u))) {
		err = systemd.Control(ctx, "enable", string(u))
	}
	if err != nil {
		return err
	}
	if changed || restart {
		return systemd.Control(ctx, "restart", string(u))
	}
	return systemd.Control(ctx, "start", string(u))
}

// remove stops and deletes the unit, if the installer has written it.
func (u unit) remove(ctx context.Context) error {
	if !isOurs(u.path()) {
		return nil
	}
	if err := systemd.Control(ctx, "stop", string(u)); err != nil {
		return err
	}
	return u.delete(ctx)
}

// delete is remove without stopping the unit.
func (u unit) delete(ctx context.Context) error {
	if !isOurs(u.path()) {
		return nil
	}
	if err := systemd.Control(ctx, "disable", "--no-reload", string(u)); err != nil {
		return err
	}
	return os.Remove(u.path())
}
