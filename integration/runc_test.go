//go:build integration

package integration

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"nvshim/integration/internal/node"
)

// runcWrapper stands between the shim and the real runc, to record its commands
// and to hold or fail chosen ones.
type runcWrapper struct {
	h   *host
	dir string
}

// wrapRunc puts the wrapper at path, which may be runc's own place on PATH.
func (h *host) wrapRunc(path string) runcWrapper {
	h.Helper()
	w := runcWrapper{h: h, dir: h.TempDir()}
	h.write(path, `#!/bin/sh
dir=`+w.dir+`
echo "$*" >>$dir/calls
for verb; do
	case $verb in create|start|exec|kill|delete|ps|features) break;; esac
done
if [ $verb = create ]; then
	owner=$(stat -L -c %u:%g /proc/$$/fd/1)
	echo $owner >$dir/stdout-owner
fi
if [ -e $dir/hold-$verb ]; then
	: >$dir/held-$verb
	while [ -e $dir/hold-$verb ]; do sleep 0.01; done
fi
if [ -e $dir/fail-$verb ]; then
	echo "$verb was told to fail" >&2
	exit 1
fi
exec `+wrappedRunc+` "$@"
`)
	return w
}

func (w runcWrapper) set(file string) (unset func()) {
	w.h.write(filepath.Join(w.dir, file), "")
	return func() { w.h.NoError(os.Remove(filepath.Join(w.dir, file))) }
}

func (w runcWrapper) fail(verb string) (mend func()) {
	return w.set("fail-" + verb)
}

// holdDuring starts call, and returns once that has led to a runc command, which
// stays held until release.
func (w runcWrapper) holdDuring(verb string, call func() error) (result <-chan error, release func()) {
	w.h.Helper()
	held := filepath.Join(w.dir, "held-"+verb)
	w.h.NoError(os.RemoveAll(held))
	release = w.set("hold-" + verb)
	done := make(chan error, 1)
	go func() { done <- call() }()
	w.h.eventually("runc "+verb+" is held", func() bool {
		_, err := os.Stat(held)
		return err == nil
	})
	return done, release
}

// calls returns the arguments of every command so far that had this verb.
func (w runcWrapper) calls(verb string) []string {
	var matching []string
	for line := range strings.Lines(w.h.read(filepath.Join(w.dir, "calls"))) {
		if strings.Contains(line, " "+verb+" ") {
			matching = append(matching, strings.TrimSpace(line))
		}
	}
	return matching
}

func TestRuncIsRunOnlyWhereItHasWorkToDo(t *testing.T) {
	onPlainHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		running := h.start(task{id: "running"})
		h.NoError(running.Kill(h.ctx, syscall.SIGKILL))
		h.Equal(137, h.finish(running))
		h.nothingLeft()
		h.Empty(runc.calls("kill"))
		h.Len(runc.calls("delete"), 1)
		h.NotContains(runc.calls("delete")[0], "--force")

		paused := h.start(task{id: "paused"})
		h.NoError(paused.Pause(h.ctx))
		h.NoError(paused.Kill(h.ctx, syscall.SIGKILL))
		h.Equal(137, h.finish(paused))
		h.Len(runc.calls("kill"), 1, "it has to thaw the container")
	})
}
