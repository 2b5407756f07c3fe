//go:build integration && checkpoint

package integration

import (
	"strconv"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

func TestACounterCarriesOnWhenRestored(t *testing.T) {
	onPlainHost(t, func(h *host) {
		h.must("criu", "--version")
		events := h.recordEvents()
		var before, after buffer
		// Dumping a network namespace needs socket diagnostics that some kernels lack.
		running := h.start(task{id: "c", script: "i=0; while :; do echo $((i += 1)); sleep 0.05; done", io: before.asOutput(),
			spec: []oci.SpecOpts{oci.WithHostNamespace(specs.NetworkNamespace)}})
		h.eventuallyPrints(&before, "\n5\n")

		saved := h.TempDir()
		_, err := running.Checkpoint(h.ctx, containerd.WithCheckpointImagePath(saved))
		h.NoError(err)
		h.Equal(containerd.Running, h.status(running))
		h.NoError(running.Kill(h.ctx, unix.SIGKILL))
		h.finish(running)
		h.Equal([]string{"create c", "start c", "paused c", "checkpointed c", "resumed c", "exit c 137", "delete c"}, events.through("delete c"))

		container, err := h.client.LoadContainer(h.ctx, "c")
		h.NoError(err)
		restored, err := container.NewTask(h.ctx, after.asOutput(), containerd.WithRestoreImagePath(saved))
		h.NoError(err)
		h.NoError(restored.Start(h.ctx))
		h.eventuallyPrints(&after, "\n")
		first, err := strconv.Atoi(strings.Fields(after.String())[0])
		h.NoError(err)
		h.Greater(first, 5)
		h.Equal("alive\n", h.exec(restored, "echo alive"))
		h.NoError(restored.Kill(h.ctx, unix.SIGKILL))
		h.Equal(137, h.finish(restored))
	})
}
