// Command gputest checks the runtime on a host's real GPUs. It expects to find the programs
// and the image in the folder of its own executable, which is how `make test-gpu` packs
// them.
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
	"time"

	"nvshim/integration/internal/gpucheck"
	"nvshim/integration/internal/sandbox"
)

// exitNoGPU is the exit status on a machine without a GPU, where the checks neither pass nor
// fail.
const exitNoGPU = 3

func main() {
	sandbox.Init()
	var options gpucheck.Options
	flag.StringVar(&options.Folder, "folder", "", "the folder with the programs and image.tar (default: the folder of this program)")
	flag.StringVar(&options.Output, "output", "", "the folder for "+gpucheck.ReportFile+" and "+gpucheck.CaptureFile+" (default: a new temporary one)")
	flag.BoolVar(&options.NoSandbox, "no-sandbox", false, "run containers without a sandbox; this leaves files behind, so use it only on a throw-away machine")
	flag.DurationVar(&options.Limit, "limit", 7*time.Minute, "time limit for all steps together; cleaning up can take 40s more")
	flag.DurationVar(&options.StepLimit, "step-limit", 40*time.Second, "time limit for one step; copying the driver gets twice this time, and PyTorch four times")
	pack := flag.Bool("pack", false, "add the image and the helper programs to the programs' folder, instead of running the checks")
	packImage := flag.String("pack-image", "", "write the image's archive to this file, instead of running the checks")
	phase := flag.String(gpucheck.PhaseFlag, "", "internal: gputest passes this flag to its child processes")
	flag.Parse()

	// Catching SIGPIPE lets a phase clean up after its parent was killed.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	var err error
	options.Folder, err = programsFolder(options.Folder)
	switch {
	case err != nil:
	case *packImage != "":
		err = gpucheck.PackImage(*packImage)
	case *pack:
		err = gpucheck.Pack(options.Folder)
	case *phase != "":
		err = gpucheck.RunPhase(ctx, *phase, os.Stdout)
	default:
		err = check(ctx, options)
	}
	stop()
	if errors.Is(err, gpucheck.ErrNoGPU) {
		os.Exit(exitNoGPU)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "gputest:", err)
		os.Exit(1)
	}
}

func programsFolder(given string) (string, error) {
	if given != "" {
		return filepath.Abs(given)
	}
	self, err := os.Executable()
	return filepath.Dir(self), err
}

func check(ctx context.Context, options gpucheck.Options) error {
	if options.Output == "" {
		folder, err := os.MkdirTemp("", "gputest-results-")
		if err != nil {
			return err
		}
		// The person who ran sudo has to be able to read the results.
		if err := os.Chmod(folder, 0o755); err != nil {
			return err
		}
		options.Output = folder
	}
	fmt.Fprintf(os.Stderr, "The results go to %s. You can share %s publicly, but %s contains serial numbers and the host's name.\n",
		options.Output, gpucheck.ReportFile, gpucheck.CaptureFile)
	return gpucheck.Run(ctx, options, os.Stdout)
}
