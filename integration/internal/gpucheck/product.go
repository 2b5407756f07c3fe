package gpucheck

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/integration/internal/capture"
)

// checkProduct runs nvshim outside containers, and returns its listing.
func checkProduct(r *runner, g *rig) capture.Listing {
	listing, found := obtain(r, "nvshim finds the driver and the GPUs by itself", captureListing)
	if !found {
		listing, _ = obtain(r, "nvshim finds them with search_paths", func(s *step) (capture.Listing, error) {
			if _, err := configure(s, settings{SearchPaths: foldersOf(r.job.Findings.DriverFiles)}); err != nil {
				return capture.Listing{}, err
			}
			return captureListing(s)
		})
	}
	r.check("nvshim lists each GPU that the kernel shows, as usable", func(*step) error {
		if len(listing.GPUs) == 0 {
			return skipped("nvshim gave no list")
		}
		var errs []error
		for _, gpu := range listing.GPUs {
			if gpu.Fault != "" {
				errs = append(errs, fmt.Errorf("GPU %d: %s", gpu.Index, gpu.Fault))
			}
		}
		if len(listing.GPUs) != len(cards()) {
			errs = append(errs, fmt.Errorf("nvshim lists %d GPUs, and /proc has %d", len(listing.GPUs), len(cards())))
		}
		return errors.Join(errs...)
	})
	r.check("the probe's NVML calls are recorded", func(s *step) error {
		t, err := newTrace(s, g, capture.ProbeCallsEntry)
		if err != nil {
			return err
		}
		_, err = s.runWith(t.env, "nvshim", "probe")
		return errors.Join(err, t.keep(s))
	})
	if gpus := usable(listing); len(gpus) > 0 {
		checkWatcher(r, g, listing.Driver.Version, gpus[0])
	}
	return listing
}

func list(s *step) (listing capture.Listing, output string, err error) {
	output, err = s.run("nvshim", "list", "--json")
	if err == nil {
		err = json.Unmarshal([]byte(output), &listing)
	}
	return listing, output, err
}

func captureListing(s *step) (capture.Listing, error) {
	listing, output, err := list(s)
	if err != nil {
		return listing, err
	}
	s.keep(capture.ListingEntry, []byte(output))
	s.keepFiles("nvshim", "/run/containerd-shim-nvidia/inventory.json")
	table, err := s.run("nvshim", "list")
	s.tell(table)
	if err == nil && len(listing.GPUs) == 0 {
		err = errors.New("nvshim lists no GPU")
	}
	return listing, err
}

// trace records the NVML calls of a program that runs with env.
type trace struct {
	env         []string
	file, entry string
}

func newTrace(s *step, g *rig, entry string) (trace, error) {
	library, err := s.packed(tracerFile)
	if err != nil {
		return trace{}, err
	}
	file := filepath.Join(g.dir, filepath.Base(entry))
	return trace{env: []string{"LD_PRELOAD=" + library, "NVML_TRACE_FILE=" + file}, file: file, entry: entry}, nil
}

// keep puts the calls into the capture, and lists in the report those that returned an
// error. Such a call does not fail the step, because most GPUs lack some feature.
func (t trace) keep(s *step) error {
	content, err := os.ReadFile(t.file)
	if err != nil {
		return err
	}
	calls, err := capture.ParseCalls(string(content))
	if err != nil {
		return err
	}
	if len(calls) == 0 {
		return errors.New("no NVML call was recorded")
	}
	s.keep(t.entry, content)
	var refused []string
	for _, call := range calls {
		text := fmt.Sprintf("%s returned %d", call.Symbol, call.Code)
		if call.Code != 0 && !slices.Contains(refused, text) {
			refused = append(refused, text)
		}
	}
	s.tell(strings.Join(append([]string{fmt.Sprintf("%d NVML calls", len(calls))}, refused...), "\n"))
	return nil
}
