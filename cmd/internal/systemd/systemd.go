// Package systemd asks about the host's units, and controls them.
package systemd

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"nvshim/internal/problem"
)

// IsRunning reports whether systemd is the host's init system.
func IsRunning() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}

// IsEnabled reports whether a unit, named with its suffix, starts at boot.
func IsEnabled(unit string) bool {
	links, _ := filepath.Glob("/etc/systemd/system/*.wants/" + unit)
	return len(links) > 0
}

// Control runs systemctl with the given arguments.
func Control(ctx context.Context, args ...string) error {
	if !IsRunning() {
		return problem.Causef("cannot run systemctl, because systemd is not running").Remedyf("restart the engine with this host's init system")
	}
	output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("systemctl %s failed (%w): %s", strings.Join(args, " "), err, strings.Join(strings.Fields(string(output)), " "))
	}
	return nil
}
