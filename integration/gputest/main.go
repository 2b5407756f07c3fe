// Command gputest checks the runtime on a host's real GPUs. It expects the
// programs and the image in its own folder, as `make test-gpu` packs them.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"nvshim/integration/internal/gpucheck"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
)

// exitNoGPU is neither success nor failure.
const exitNoGPU = 3

func main() {
	sandbox.Init()
	packImage := flag.String("pack-image", "", "write the image's archive to this file, and check nothing")
	folder := flag.String("folder", "", "the folder with the programs and image.tar, if not this program's")
	flag.Parse()

	var err error
	switch cards, _ := filepath.Glob("/proc/driver/nvidia/gpus/*"); {
	case *packImage != "":
		err = gpucheck.PackImage(*packImage)
	case len(cards) == 0:
		fmt.Println("This machine has no NVIDIA GPU with a loaded driver, so nothing was checked.")
		os.Exit(exitNoGPU)
	case sandbox.Inside():
		err = check(*folder)
	default:
		err = enterSandbox(*folder)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "gputest:", err)
		os.Exit(1)
	}
}

func enterSandbox(folder string) error {
	self, err := os.Executable()
	if folder == "" {
		folder = filepath.Dir(self)
	}
	folder, absErr := filepath.Abs(folder)
	if err := errors.Join(err, absErr); err != nil {
		return err
	}
	shared := []string{folder}
	// The sandbox shows only the root filesystem, and has a /run of its own.
	for _, driver := range []string{"/run/nvidia/driver", "/run/opengl-driver", "/run/current-system", "/nix/store", "/home/kubernetes/bin/nvidia"} {
		if _, err := os.Stat(driver); err == nil {
			shared = append(shared, driver)
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return sandbox.Run(ctx, sandbox.Config{Shared: shared}, []string{"-folder", folder}, os.Stdout)
}

func check(folder string) error {
	if err := (node.Programs{Product: folder, Containerd: folder, Runc: folder}).Install(); err != nil {
		return err
	}
	if _, err := node.StartContainerd(node.WithoutCRI); err != nil {
		return err
	}
	fmt.Println("```")
	defer fmt.Println("```")
	return gpucheck.Run(os.Stdout, folder+"/image.tar")
}
