// Package gpucheck checks that containers work with the host's GPUs, and writes a
// report for a bug. It only reads the GPUs' settings.
package gpucheck

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
)

const imageName = "localhost/gpucheck:1"

//go:embed csrc/vectoradd.c
var vectorAddSource string

// PackImage writes the archive of the image that Run needs. It needs gcc.
func PackImage(archive string) error {
	root, err := os.MkdirTemp("", "gpucheck")
	if err != nil {
		return err
	}
	defer os.RemoveAll(root)
	if err := errors.Join(image.Debian(root), shell.Compile(root+"/usr/bin/vectoradd", vectorAddSource, "-ldl")); err != nil {
		return err
	}
	packed, err := image.Pack(root, oci.ImageConfig{})
	if err != nil {
		return err
	}
	return packed.WriteArchive(archive, imageName)
}

type gpu struct {
	UUID, Fault string
	Minor       int
	MIG         []struct{ UUID string }
}

// report prints each check as it ends.
type report struct {
	out    io.Writer
	failed int
}

// Run needs a node whose containerd is running. It fails if a check does.
func Run(out io.Writer, archive string) error {
	r := &report{out: out}
	r.describeHost()
	if _, err := shell.Run("ctr", "images", "import", archive); err != nil {
		return err
	}
	var listing struct{ GPUs []gpu }
	output, err := shell.Run("nvshim", "list", "--json")
	if err == nil {
		err = json.Unmarshal([]byte(output), &listing)
	}
	r.record("the probe lists GPUs", err == nil && len(listing.GPUs) > 0, output)
	for index, g := range listing.GPUs {
		if g.Fault != "" {
			r.record(fmt.Sprintf("GPU %d answers", index), false, g.Fault)
			continue
		}
		r.checkGPU(index, g, listing.GPUs)
	}
	if r.failed > 0 {
		return fmt.Errorf("%d checks failed", r.failed)
	}
	return nil
}

func (r *report) describeHost() {
	for _, command := range [][]string{
		{"uname", "-srm"}, {"grep", "PRETTY_NAME", "/etc/os-release"}, {"stat", "-fc", "cgroups: %T", "/sys/fs/cgroup"}, {"head", "-n1", "/proc/driver/nvidia/version"},
		{node.Shim, "-version"}, {"containerd", "--version"}, {"runc", "--version"}, {"nvshim", "list"},
	} {
		output, _ := shell.Run(command[0], command[1:]...)
		_, _ = fmt.Fprint(r.out, output)
	}
	_, _ = fmt.Fprintln(r.out)
}

func (r *report) checkGPU(index int, g gpu, all []gpu) {
	device := g.UUID
	if len(g.MIG) > 0 {
		device = g.MIG[0].UUID
	}
	output, ran := inContainer(device, "nvidia-smi", "-L")
	r.record(fmt.Sprintf("GPU %d: nvidia-smi shows it alone", index), ran && strings.Contains(output, g.UUID) && strings.Count(output, "UUID: GPU-") == 1, output)

	// With one GPU, a number that no GPU has shows that the kernel checks.
	others := []int{(g.Minor + 1) % 254}
	for _, other := range all {
		if other.Fault == "" && other.Minor != g.Minor && !slices.Contains(others, other.Minor) {
			others = append(others, other.Minor)
		}
	}
	command := []string{"check", "mknod", fmt.Sprint("195:", g.Minor)}
	for _, minor := range others {
		command = append(command, fmt.Sprint("195:", minor))
	}
	output, ran = inContainer(device, command...)
	r.record(fmt.Sprintf("GPU %d: the kernel allows it and denies the others", index),
		ran && strings.HasPrefix(output, command[2]+": allowed\n") && strings.Count(output, "denied (EPERM)") == len(others), output)

	output, ran = inContainer(device, "vectoradd")
	r.record(fmt.Sprintf("GPU %d: CUDA adds two vectors", index), ran && strings.Contains(output, "sums are right"), output)
}

func (r *report) record(claim string, holds bool, output string) {
	if holds {
		_, _ = fmt.Fprintln(r.out, "PASS", claim)
		return
	}
	r.failed++
	_, _ = fmt.Fprintf(r.out, "FAIL %s\n     %s\n", claim, strings.ReplaceAll(strings.TrimSpace(output), "\n", "\n     "))
}

func inContainer(device string, command ...string) (output string, succeeded bool) {
	// The host's settings may heed the variable only with this capability.
	args := []string{"run", "--rm", "--runtime", node.Runtime, "--cpu-shares", "0", "--cap-add", "CAP_SYS_ADMIN", "--env", "NVIDIA_VISIBLE_DEVICES=" + device, imageName, "gpucheck"}
	output, err := shell.Run("ctr", append(args, command...)...)
	return output, err == nil
}
