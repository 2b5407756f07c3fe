//go:build integration && engines

package integration

import "testing"

func TestEnginePodmansContainersKeepTheProgramsInstalled(t *testing.T) {
	onPodmanHost(t, false, func(h *host) {
		root := h.root()
		root.must("podman", "import", imageArchive, debianImage)
		start := func(runtime string) string {
			root.must("podman", "run", "--name="+runtime, "--detach", "--runtime", runtime, debianImage, "check", "pause")
			return root.must("podman", "inspect", "--format={{.Id}}", runtime)[:12]
		}
		wrapped, stock := start("nvshim-runc"), start("runc")
		defer root.must("podman", "rm", "--force", "--time=0", "runc")

		refusal := h.nvshimFails(exitInUse, "uninstall", "--check")
		h.Contains(refusal, "container "+wrapped)
		h.NotContains(refusal, stock)
		root.must("podman", "rm", "--force", "--time=0", "nvshim-runc")
		h.must("nvshim", "uninstall", "--check")
	})
}
