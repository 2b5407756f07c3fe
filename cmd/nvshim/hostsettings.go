package main

import (
	"errors"
	"fmt"
	"io/fs"
	"sync"

	"github.com/containerd/log"

	"nvshim/cmd/internal/config"
	"nvshim/gpu"
)

// checkingHostSettings returns config.Load for a plugin in a pod that sees the host's settings at
// path. It fails while the shim would refuse that file, but takes no value from it, because the
// paths in it are the host's.
func checkingHostSettings(path string) func() (gpu.Settings, error) {
	var warned sync.Once
	return func() (gpu.Settings, error) {
		err := config.CheckFile(path)
		// The shim can read files that the pod cannot: a link that leaves the mounted folder,
		// or another user's private file. It enforces the settings either way.
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
			warned.Do(func() { log.L.Warnf("cannot check the host's settings, so a mistake in them goes unnoticed: %v", err) })
		} else if err != nil {
			return gpu.Settings{}, fmt.Errorf("the node's settings are invalid, so no GPU container can start: %w", err)
		}
		return config.Load()
	}
}
