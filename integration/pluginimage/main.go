// Command pluginimage packs the device plugin's OCI image from nvshim and this machine's
// glibc. The image contains no driver, because the shim adds the node's driver to the
// plugin's container.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
)

func main() {
	nvshim := flag.String("nvshim", "", "the path of the nvshim binary to put in the image")
	name := flag.String("name", "", "the image's name")
	output := flag.String("output", "", "the archive to write")
	flag.Parse()
	if err := pack(*nvshim, *name, *output); err != nil {
		fmt.Fprintln(os.Stderr, "pluginimage:", err)
		os.Exit(1)
	}
}

func pack(nvshim, name, output string) error {
	root, err := os.MkdirTemp("", "pluginimage")
	if err != nil {
		return err
	}
	defer os.RemoveAll(root)
	if err := errors.Join(os.Chmod(root, 0o755), image.ForDriverClient(root, nvshim)); err != nil {
		return err
	}
	packed, err := image.Pack(root, oci.ImageConfig{Entrypoint: []string{"nvshim", "device-plugin"}})
	if err != nil {
		return err
	}
	if err := packed.WriteArchive(output+".new", name); err != nil {
		return err
	}
	return os.Rename(output+".new", output)
}
