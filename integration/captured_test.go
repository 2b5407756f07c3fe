//go:build integration

package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"nvshim/integration/internal/capture"
	"nvshim/integration/internal/simgpu"
)

// Each capture.tar.gz of gputest that is put into testdata/captures becomes a host here.
func TestTheProductServesEachCapturedHost(t *testing.T) {
	t.Parallel()
	t.Run("a rehearsal", func(t *testing.T) {
		onCloudVM(t, hostConfig{noDriver: true}, func(h *host) {
			h.installCloudDriver(cloudPrefix)
			h.NoError(simgpu.Partition(0, slice4g, slice2g))
			// gputest has no image here, so its containers fail at once. They add nothing to the host's facts.
			h.replayCapture(h.gputest().Capture)
		})
	})
	archives, err := filepath.Glob("testdata/captures/*.tar.gz")
	require.NoError(t, err)
	for _, archive := range archives {
		t.Run(filepath.Base(archive), func(t *testing.T) {
			onPlainHost(t, func(h *host) {
				captured, err := capture.Read(archive)
				h.NoError(err)
				h.serveCapturedHost(captured)
			})
		})
	}
}

// replayCapture takes the driver off a cloud VM, and brings it back from the VM's capture.
func (h *host) replayCapture(captured *capture.Capture) {
	h.Helper()
	gpus := simgpu.GPUs()
	nodes, _ := filepath.Glob("/dev/nvidia*")
	for _, path := range append(nodes, "/etc/ld.so.preload") {
		h.NoError(os.RemoveAll(path))
	}
	h.NoError(errors.Join(unix.Unmount(cloudPrefix, unix.MNT_DETACH), simgpu.HideDriver()))
	h.Contains(h.refusal("--env=NVIDIA_VISIBLE_DEVICES=0"), "no NVIDIA driver is loaded")
	h.serveCapturedHost(captured)
	h.Equal(gpus, simgpu.GPUs())
	h.Contains(h.must("nvshim", "list"), "mounted one by one")
}

// serveCapturedHost holds the product to what nvidia-smi and the listings said on the host.
func (h *host) serveCapturedHost(captured *capture.Capture) {
	h.Helper()
	h.NoError(simgpu.BootCapture(captured))
	listed := h.listed()
	h.Len(listed, len(captured.GPUs))
	for i, gpu := range captured.GPUs {
		h.Equal([]string{gpu.UUID, gpu.Name, gpu.BusID}, []string{listed[i].UUID, listed[i].Model, strings.ToUpper("0000" + listed[i].BusID)})
		h.Equal([]string{gpu.UUID}, h.seenBy(gpus(fmt.Sprint(gpu.Index))))
	}

	for _, gpu := range captured.Listing.GPUs {
		for i, mig := range gpu.MIG {
			h.Equal(mig.Profile, listed[gpu.Index].MIG[i].Profile)
			h.Equal([]string{gpu.UUID, mig.UUID}, h.seenBy(gpus(mig.UUID)))
		}
	}

	injected := strings.Fields(h.sh("cd /usr/lib/nvidia-host; ls lib bin share", gpus("0")))
	var expected []string
	for _, f := range captured.DriverFiles {
		name := filepath.Base(f.Path)
		isLibrary := f.ELFClass == 64 && strings.HasSuffix(name, ".so."+simgpu.ModuleVersion()) && !strings.Contains(f.Path, "glxserver") && !strings.Contains(f.Path, "xorg")
		if f.Type == capture.Regular && (isLibrary || slices.Contains([]string{"nvidia-smi", "nvidia_icd.json", "nvoptix.bin"}, name)) {
			expected = append(expected, name)
		}
	}
	h.Contains(expected, "nvidia-smi")
	h.Subset(injected, expected)
	h.NotRegexp("(?m)^fail (kernel|libraries|GPUs|device nodes)", h.diagnose())
}
