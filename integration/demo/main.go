// Command demo runs a GPU container on a private containerd, and shows that it can open the
// GPU that it requested and no other.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
	"nvshim/integration/internal/simgpu"
)

const imageName = "localhost/demo:1"

func main() {
	sandbox.Init()
	var programs node.Programs
	programs.RegisterFlags()
	flag.Parse()

	run := enterSandbox
	if sandbox.Inside() {
		run = demo
	}
	if err := run(programs); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func enterSandbox(programs node.Programs) error {
	folders, err := programs.Folders()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return sandbox.Run(ctx, sandbox.Config{Shared: folders}, os.Args[1:], os.Stdout)
}

func demo(programs node.Programs) error {
	if err := programs.Install(); err != nil {
		return err
	}
	kind, err := chooseGPUs()
	if err != nil {
		return err
	}
	fmt.Print("Starting a private containerd, in namespaces that end with this demo.\n")
	if err := image.Debian("/tmp/rootfs"); err != nil {
		return err
	}
	if _, err := node.StartContainerd(node.WithoutCRI); err != nil {
		return err
	}
	if err := node.Import("default", imageName, "/tmp/rootfs", oci.ImageConfig{}); err != nil {
		return err
	}

	listing, err := show("The host's GPUs:", "nvshim", "list")
	if err != nil {
		return err
	}
	granted, other, err := pickMinors(listing)
	if err != nil {
		return err
	}
	if _, err := show("A container that asks for GPU 0 sees that GPU alone:", inContainer("nvidia-smi")...); err != nil {
		return err
	}
	own, foreign := fmt.Sprintf("%d:%d", simgpu.Major, granted), fmt.Sprintf("%d:%d", simgpu.Major, other)
	title := fmt.Sprintf("The container can create device nodes, but the kernel lets it open only its own GPU (%s), and not another (%s):", own, foreign)
	verdicts, err := show(title, inContainer("check", "mknod", own, foreign)...)
	if err != nil {
		return err
	}
	if verdicts != own+": allowed\n"+foreign+": denied (EPERM)\n" {
		return errors.New("the container should be able to open its own GPU and no other, but the output above shows otherwise")
	}
	fmt.Printf("\nGPU 0 was granted and the other device denied, on %s.\n", kind)
	return nil
}

// chooseGPUs prints whether the demo uses real or simulated GPUs. If the machine has no real
// ones, it sets up the simulation.
func chooseGPUs() (kind string, err error) {
	if cards, _ := filepath.Glob("/proc/driver/nvidia/gpus/*"); len(cards) > 0 {
		fmt.Print("Using this machine's REAL GPUs. The demo loads the nvidia-uvm module if it is not loaded yet.\n")
		return "real GPUs", nil
	}
	fmt.Print("This machine has no NVIDIA GPU with a loaded driver, so the GPUs below are SIMULATED.\n" +
		"containerd, runc, the loader and the kernel's device checks are real.\n")
	if err := simgpu.HideDriver(); err != nil {
		return "", err
	}
	return "simulated GPUs", errors.Join(simgpu.Boot(), simgpu.WrapRunc(node.Runc))
}

// pickMinors returns the minor numbers of GPU 0 and of the next GPU. On a host with only one
// GPU, other is a minor that no GPU has.
func pickMinors(listing string) (granted, other int, err error) {
	var minors []int
	for _, match := range regexp.MustCompile(`(?m)/dev/nvidia(\d+)$`).FindAllStringSubmatch(listing, 2) {
		minor, _ := strconv.Atoi(match[1])
		minors = append(minors, minor)
	}
	if len(minors) == 0 {
		return 0, 0, errors.New("nvshim lists no usable GPU")
	}
	minors = append(minors, minors[0]+1)
	return minors[0], minors[1], nil
}

func inContainer(command ...string) []string {
	args := []string{"ctr", "run", "--rm", "--runtime", node.Runtime, "--env", "NVIDIA_VISIBLE_DEVICES=0"}
	if !node.HasController("cpu") {
		args = append(args, "--cpu-shares", "0")
	}
	return append(append(args, imageName, "demo"), command...)
}

func show(title string, command ...string) (string, error) {
	fmt.Printf("\n%s\n\n  $ %s\n", title, strings.Join(command, " "))
	output, err := shell.Run(command[0], command[1:]...)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(output) {
		fmt.Print("  ", line)
	}
	return output, nil
}
