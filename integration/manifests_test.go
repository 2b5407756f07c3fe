//go:build integration

package integration

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

// vulkanDriver prints a line each time that Vulkan's loader adds it as a driver. It then
// declines, because it has no GPU to offer.
const vulkanDriver = `#include <stdio.h>
int vk_icdNegotiateLoaderICDInterfaceVersion(unsigned *version) { puts("a driver"); return -9; }`

// vulkanClient makes the loader look for drivers. 1 is the type of VkInstanceCreateInfo.
const vulkanClient = `int vkCreateInstance(const void *info, const void *allocator, void **instance);
int main(void) { long info[8] = {1}; void *instance; vkCreateInstance(info, 0, &instance); }`

// rootWithVulkan returns a root filesystem with the machine's Vulkan loader, and the program
// vulkan that calls it.
func (h *host) rootWithVulkan() string {
	h.Helper()
	loader := strings.TrimSpace(h.must("gcc", "-print-file-name=libvulkan.so.1"))
	if !filepath.IsAbs(loader) {
		h.Skip("this needs Vulkan's loader, which is in Debian's libvulkan1")
	}
	root := h.copyOfDebian()
	client := root + "/usr/bin/vulkan"
	h.NoError(shell.Compile(client, vulkanClient, "-Wl,--no-as-needed", "-l:libvulkan.so.1"))
	h.NoError(image.AddLibrariesOf(root, client))
	return root
}

func TestProgramsFindTheDriversFilesWhereTheyLook(t *testing.T) {
	const etc, share = "/etc/vulkan/icd.d/nvidia_icd.json", "/usr/share/vulkan/icd.d/nvidia_icd.json"
	onGPUHost(t, func(h *host) {
		h.installFullDriver()
		h.NoError(shell.Compile(simgpu.LibraryDir()+"/libGLX_nvidia.so."+simgpu.Version, vulkanDriver, "-shared", "-fPIC", "-Wl,-soname,libGLX_nvidia.so.0"))
		root := h.rootWithVulkan()
		plain := h.importRoot(root)
		root = h.rootWithVulkan()
		h.write(root+share, h.read(share))
		shipping := h.importRoot(root)

		// The script counts the drivers with the environment that it has, and then in a scan.
		const countDrivers = "vulkan 2>/dev/null; echo scan; env -i /usr/bin/vulkan 2>/dev/null"
		const foundOnce = "a driver\nscan\na driver\n"
		listMissing := "cd /usr/lib/nvidia-host/lib; for name in *; do test -e " + simgpu.LibraryDir() + "/$name || echo no $name; done; "
		for _, mounting := range []string{"view", "one mount per file"} {
			if mounting != "view" {
				h.NoError(sandbox.Mount("tmpfs", views, "tmpfs", unix.MS_NOEXEC, ""))
			}
			h.generateCDI(cdiFile)
			h.Equal(mounting == "view", !strings.Contains(h.read(cdiFile), "-fill-folder"))
			for _, way := range []struct {
				name  string
				flags []string
			}{
				{"the shim", []string{gpus("0")}},
				{"nvshim-runc", onStockShim("--runc-binary=nvshim-runc", gpus("0"))},
				{"CDI", onStockShim(cdiDevice("0"))},
			} {
				run := func(image, script string, flags ...string) string {
					return h.run(slices.Concat(way.flags, flags, []string{image, "c", "sh", "-c", script})...)
				}
				h.runCase(mounting+" under "+way.name, func() {
					h.Equal(foundOnce, run(plain, countDrivers, env("VK_ICD_FILENAMES="+share)), "a named path")
					h.Equal(foundOnce, run(shipping, countDrivers), "an image that ships the manifest")
					h.Equal(etc+"\n"+foundOnce, run(plain, listMissing+"ls "+etc+"; "+countDrivers))
				})
			}
		}

		volume := func(source, destination string) string {
			return "--mount=type=bind,options=rbind:ro,src=" + source + ",dst=" + destination
		}
		h.Equal(foundOnce, h.run(gpus("0"), volume(share, share), plain, "c", "sh", "-c", countDrivers), "the host's manifest as a volume")
		h.write("/tmp/foreign.json", strings.Replace(h.read(share), "libGLX", "/usr/lib64/libGLX", 1))
		h.Equal(foundOnce, h.run(gpus("0"), volume("/tmp/foreign.json", share), plain, "c", "sh", "-c", countDrivers), "a volume with a path that the image lacks")
	})
}
