package kernel

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/fixture"
)

func rootWith(t *testing.T, files map[string]string) Root {
	t.Helper()
	root := t.TempDir()
	for path, content := range files {
		fixture.File(t, root+"/"+path, content)
	}
	return Root(root)
}

func TestModuleVersion(t *testing.T) {
	for _, c := range []struct{ name, line, expected string }{
		{
			"the proprietary module's version is read",
			"NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.05  Tue Mar  5 22:23:56 UTC 2024", "550.54.05",
		},
		{
			"the open module's version is read",
			"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  565.77  Release Build  (nixbld@)  Sun Feb  9 11:08:26 UTC 2025", "565.77",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			version, err := rootWith(t, map[string]string{driverDir + "/version": c.line + "\nGCC version:  gcc version 12.2.0\n"}).ModuleVersion()
			require.NoError(t, err)
			require.Equal(t, c.expected, version)
		})
	}

	_, err := rootWith(t, nil).ModuleVersion()
	require.ErrorIs(t, err, ErrNotLoaded)
	_, err = rootWith(t, map[string]string{driverDir + "/version": "NVRM version: ../1.2\nGCC version:  gcc version 12.2.0\n"}).ModuleVersion()
	require.ErrorContains(t, err, "names no driver version")
}

func TestCardsNeedNeitherUUIDNorAnAnswer(t *testing.T) {
	cards, err := rootWith(t, map[string]string{
		driverDir + "/gpus/0000:3b:00.0/information": "Model: \t\t Unknown\nGPU UUID: \t GPU-????????-????\nDevice Minor: \t 0\nGPU Excluded:\t Yes\n",
		driverDir + "/gpus/0000:06:00.0/information": "Model: \t\t Tesla V100\nBus Location: \t 0000:06:00.0\nDevice Minor: \t 11\nGPU Excluded:\t No\n",
		driverDir + "/gpus/0000:af:00.0/information": "",
	}).Cards()
	require.NoError(t, err)
	require.Equal(t, []Card{{"0000:06:00.0", 11, false}, {"0000:3b:00.0", 0, true}, {"0000:af:00.0", -1, false}}, cards)
}

func TestMajorsMatchWholeNamesOfCharacterDevices(t *testing.T) {
	majors := func(text string) (Majors, error) {
		return rootWith(t, map[string]string{"proc/devices": text}).Majors()
	}

	found, err := majors("Character devices:\n  1 mem\n195 nvidia-frontend\n234 nvidia-caps\n510 nvidia-uvm\n511 nvidia-uvm-x\n\nBlock devices:\n  8 nvidia\n")
	require.NoError(t, err)
	require.Equal(t, Majors{GPU: 195, UVM: 510, Caps: 234}, found)

	_, err = majors("Character devices:\n234 nvidia-caps\n")
	require.ErrorIs(t, err, ErrNotLoaded)
}

func TestNodeAccessIsDecimalAndNeverGuessed(t *testing.T) {
	access, err := rootWith(t, map[string]string{driverDir + "/params": "DeviceFileUID: 0\nDeviceFileGID: 44\nDeviceFileMode: 432\n"}).NodeAccess()
	require.NoError(t, err)
	require.Equal(t, NodeAccess{GID: 44, Mode: 0o660}, access)

	_, err = rootWith(t, map[string]string{driverDir + "/params": "DeviceFileUID: 0\n"}).NodeAccess()
	require.Error(t, err)
}

func TestACopyOfTheParametersLastsAsLongAsTheModule(t *testing.T) {
	root := rootWith(t, map[string]string{paramsFile: "first", "sys/module/nvidia/refcnt": ""})
	require.NoError(t, root.CopyConstantFiles())
	fixture.File(t, root.path(paramsFile), "second")
	params, err := root.Params()
	require.NoError(t, err)
	require.Equal(t, "first", params)

	require.NoError(t, os.Rename(root.path("sys/module/nvidia"), root.path("sys/module/old")))
	fixture.File(t, root.path("sys/module/nvidia/refcnt"), "")
	params, err = root.Params()
	require.NoError(t, err)
	require.Equal(t, "second", params)
}

func TestMIGInstancesKeepTheOrderThatStoredInventoriesHave(t *testing.T) {
	files := map[string]string{}
	for _, name := range []string{"mig/config", "gpu2/mig/gi1/access", "gpu2/mig/gi1/ci0/access", "gpu10/mig/gi3/ci1/access", "gpu10/mig/gi13/access"} {
		files[capabilitiesDir+"/"+name] = ""
	}
	expected := []string{"gpu10/mig/gi13", "gpu10/mig/gi3", "gpu2/mig/gi1", "gpu10/mig/gi3/ci1", "gpu2/mig/gi1/ci0"}
	require.Equal(t, expected, rootWith(t, files).MIGInstances())
	require.Empty(t, rootWith(t, nil).MIGInstances())
}

func FuzzReaders(f *testing.F) {
	for _, seed := range []string{
		"NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024\n",
		"Character devices:\n195 nvidia\n510 nvidia-uvm\n\nBlock devices:\n1 nvidia\n",
		"Device Minor: \t 3\nDeviceFileUID: 0\nDeviceFileGID: 44\nDeviceFileMode: 432\nDeviceFileMinor: 21\n",
		"config 1\ngpu0/gi0/access 3\ngpu0/gi0/ci0/access 4\n",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		files := map[string]string{}
		for _, name := range []string{"devices", "driver/nvidia/version", "driver/nvidia/params", "driver/nvidia/gpus/a/information", "driver/nvidia/capabilities/mig/config", "driver/nvidia-caps/mig-minors"} {
			files["proc/"+name] = text
		}
		root := rootWith(t, files)
		if version, err := root.ModuleVersion(); err == nil {
			require.Regexp(t, `^[0-9]+(\.[0-9]+)+$`, version, "it becomes part of a path")
		}
		if majors, err := root.Majors(); err == nil {
			require.NotZero(t, majors.GPU)
		}
		if access, err := root.NodeAccess(); err == nil {
			require.Equal(t, access.Mode.Perm(), access.Mode)
		}
		if _, mode, err := root.Capability(MIGConfig); err == nil {
			require.Equal(t, mode.Perm(), mode)
		}
		cards, err := root.Cards()
		require.NoError(t, err)
		require.GreaterOrEqual(t, cards[0].Minor, -1)
		_, err = root.InstanceMinors()
		require.NoError(t, err)
	})
}
