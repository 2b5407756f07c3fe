package gpucheck

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// injectedDir is where a container sees the driver.
const injectedDir = "/usr/lib/nvidia-host"

// loadLibraries loads each driver library in a container, each in a separate process. It
// loads a library by the SONAME of its file on the host.
func loadLibraries(s *step, g *rig, device string) error {
	c := container{device: device}
	output, err := g.run(s, c, "sh", "-c", `cd `+injectedDir+`/lib && for file in *; do [ -L "$file" ] || echo "$file"; done`)
	if err != nil {
		return err
	}
	sonames := map[string]string{}
	for _, path := range s.job.Findings.DriverFiles {
		if soname, class := readELF(path); class == 64 {
			sonames[filepath.Base(path)] = soname
		}
	}
	var names []string
	for file := range strings.FieldsSeq(output) {
		names = append(names, cmp.Or(sonames[file], file))
	}

	const script = `for name; do result=$(check load "$name" 2>&1); echo "$name $?" $result; done`
	output, err = g.run(s, c, slices.Concat([]string{"sh", "-c", script, "sh"}, names)...)
	if err != nil {
		return err
	}
	loads := sortLoads(output)
	s.tell(fmt.Sprintf("%d of %d loaded", loads.loaded, len(names)))
	if len(loads.unmet) > 0 {
		s.tell("not loaded, because they depend on a library that the image lacks: " + strings.Join(loads.unmet, ", "))
	}
	if len(loads.failures) > 0 || loads.loaded == 0 {
		return errors.New("failed to load:\n" + strings.Join(loads.failures, "\n"))
	}
	return nil
}

type loadResults struct {
	loaded int
	// unmet lists the libraries that failed to load only because a dependency outside the
	// driver is missing.
	unmet    []string
	failures []string
}

var missingLibrary = regexp.MustCompile(`^(\S+): cannot open shared object file`)

// sortLoads classifies the results of loading the libraries. The output has one line "name
// status message" for each library.
func sortLoads(output string) loadResults {
	var results loadResults
	for line := range strings.Lines(output) {
		name, rest, _ := strings.Cut(strings.TrimSpace(line), " ")
		status, message, _ := strings.Cut(rest, " ")
		missing := missingLibrary.FindStringSubmatch(message)
		switch {
		case status == "0":
			results.loaded++
		case missing != nil && missing[1] != name && !isDriverName(missing[1]):
			results.unmet = append(results.unmet, fmt.Sprintf("%s (%s)", name, missing[1]))
		default:
			results.failures = append(results.failures, fmt.Sprintf("%s: %s (status %s)", name, message, status))
		}
	}
	return results
}
