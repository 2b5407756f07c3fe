// Command pluginimage packs an OCI image from nvshim and this machine's glibc: the device
// plugin's, or with -shim, that of the chart nvshim. The image contains no driver, because the
// shim adds the node's driver to the plugin's container.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/shell"
)

func main() {
	nvshim := flag.String("nvshim", "", "the path of the nvshim binary to put in the image")
	shim := flag.String("shim", "", "the path of the shim, for an image that can install the runtime")
	dra := flag.String("dra", "", "the path of nvshim-dra, which an image with the shim has too")
	name := flag.String("name", "", "the image's name")
	output := flag.String("output", "", "the archive to write")
	flag.Parse()
	if err := pack(*nvshim, *shim, *dra, *name, *output); err != nil {
		fmt.Fprintln(os.Stderr, "pluginimage:", err)
		os.Exit(1)
	}
}

func pack(nvshim, shim, dra, name, output string) error {
	root, err := os.MkdirTemp("", "pluginimage")
	if err != nil {
		return err
	}
	defer os.RemoveAll(root)
	if err := errors.Join(os.Chmod(root, 0o755), image.ForDriverClient(root, nvshim)); err != nil {
		return err
	}
	entrypoint := []string{"nvshim", "device-plugin"}
	if shim != "" {
		entrypoint = []string{"nvshim"}
		if err := errors.Join(shell.Copy(root+"/usr/bin/containerd-shim-nvidia-v2", shim), shell.Copy(root+"/usr/bin/nvshim-dra", dra)); err != nil {
			return err
		}
	}
	packed, err := image.Pack(root, oci.ImageConfig{Entrypoint: entrypoint})
	if err != nil {
		return err
	}
	if err := packed.WriteArchive(output+".new", name); err != nil {
		return err
	}
	return os.Rename(output+".new", output)
}
