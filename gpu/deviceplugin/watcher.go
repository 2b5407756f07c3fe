package deviceplugin

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"nvshim/gpu/internal/inventory"
)

// silenceLimit is how long the child may say nothing before it counts as hung.
const silenceLimit = 2 * time.Minute

// watcher is the child that has NVML loaded. If NVML hangs or crashes, the plugin
// goes on serving kubelet.
type watcher struct {
	// subject tells whether another watcher is due.
	subject string
	stop    context.CancelFunc
	// ended yields why it did, once.
	ended chan error
}

func startWatcher(ctx context.Context, subject, nvmlPath string, gpus []string, observations chan<- inventory.Observation) *watcher {
	ctx, stop := context.WithCancel(ctx)
	w := &watcher{subject: subject, stop: stop, ended: make(chan error, 1)}
	go func() { w.ended <- runWatcher(ctx, nvmlPath, gpus, observations) }()
	return w
}

func runWatcher(ctx context.Context, nvmlPath string, gpus []string, observations chan<- inventory.Observation) error {
	reader, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	defer reader.Close()
	ctx, kill := context.WithCancel(ctx)
	defer kill()
	// The link still leads to this very program after an upgrade has replaced it.
	child := exec.CommandContext(ctx, "/proc/self/exe", append([]string{inventory.WatchVerb, nvmlPath}, gpus...)...)
	child.Args[0], child.Stderr, child.ExtraFiles = "nvshim", os.Stderr, []*os.File{writer}
	// Its own group keeps Ctrl-C from passing for a crash.
	child.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	err = child.Start()
	writer.Close()
	if err != nil {
		return err
	}

	decoder := json.NewDecoder(reader)
	for err == nil {
		var observation inventory.Observation
		_ = reader.SetReadDeadline(time.Now().Add(silenceLimit))
		if err = decoder.Decode(&observation); err == nil {
			select {
			case observations <- observation:
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
	}
	kill()
	_ = child.Wait()
	return fmt.Errorf("the GPU watcher stopped (%w)", err)
}
