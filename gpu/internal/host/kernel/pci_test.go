package kernel

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWhichPCIDevicesAreGPUsForContainers(t *testing.T) {
	for _, c := range []struct {
		name, vendor, class, driver string
		isGPU                       bool
	}{
		{"a 3D controller without a driver is one", "0x10de", "0x030200", "", true},
		{"a VGA card that nouveau holds is one", "0x10de", "0x030000", "nouveau", true},
		{"a GPU for virtual machines is none", "0x10de", "0x030200", "vfio-pci", false},
		{"NVIDIA's bridge is none", "0x10de", "0x060400", "", false},
		{"another maker's GPU is none", "0x1002", "0x030000", "", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			const device = pciDir + "/0000:3b:00.0"
			root := rootWith(t, map[string]string{device + "/vendor": c.vendor + "\n", device + "/class": c.class + "\n"})
			if c.driver != "" {
				require.NoError(t, os.Symlink("../../drivers/"+c.driver, root.path(device, "driver")))
			}
			require.Equal(t, c.isGPU, root.HasGPU())
		})
	}
}
