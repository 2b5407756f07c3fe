package deviceplugin

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/atomicwriter"

	"nvshim/gpu/internal/device"
)

// labelWriter keeps the file that node-feature-discovery turns into node labels.
type labelWriter struct {
	// These fields describe the file as it was written. path is empty if there is none.
	path        string
	written     labels
	noTimestamp bool
}

func (w *labelWriter) write(config Config, l labels) error {
	if config.LabelsFile != w.path {
		w.remove()
	}
	if config.LabelsFile == "" || (maps.Equal(l, w.written) && config.NoTimestamp == w.noTimestamp) {
		return nil
	}
	var text strings.Builder
	for _, key := range slices.Sorted(maps.Keys(l)) {
		fmt.Fprintf(&text, "%s%s=%s\n", resourcePrefix, key, l[key])
	}
	if !config.NoTimestamp {
		fmt.Fprintf(&text, "%sgfd.timestamp=%d\n", resourcePrefix, time.Now().Unix())
	}
	err := os.MkdirAll(filepath.Dir(config.LabelsFile), 0o755)
	if err == nil {
		err = atomicwriter.WriteFile(config.LabelsFile, []byte(text.String()), 0o644)
	}
	if err != nil {
		return fmt.Errorf("cannot write the node's labels to %s: %w", config.LabelsFile, rootCause(err))
	}
	*w = labelWriter{path: config.LabelsFile, written: l, noTimestamp: config.NoTimestamp}
	return nil
}

func (w *labelWriter) remove() {
	if w.path != "" {
		_ = os.Remove(w.path)
	}
	*w = labelWriter{}
}

// labels are keyed without their prefix.
type labels map[string]string

func (l labels) withPrefix() map[string]string {
	full := make(map[string]string, len(l))
	for key, value := range l {
		full[resourcePrefix+key] = value
	}
	return full
}

var notInLabels = regexp.MustCompile(`[^A-Za-z0-9._-]+`)

// set turns value into a valid label value. If nothing is left of it, the label is left out.
func (l labels) set(key, value string) {
	const maxLength = 63
	value = notInLabels.ReplaceAllString(strings.Join(strings.Fields(value), "-"), "")
	value = strings.Trim(value[:min(len(value), maxLength)], "._-")
	if value != "" {
		l[key] = value
	}
}

func (l labels) setNumber(key string, value int) {
	l[key] = strconv.Itoa(value)
}

// setFields spreads the fields of a dotted version over keys.
func (l labels) setFields(version, prefix string, names ...string) {
	for i, field := range strings.SplitN(version, ".", len(names)) {
		l.set(prefix+names[i], field)
	}
}

func labelsOf(o *offer, strategy, machine string) labels {
	l, inv := labels{}, o.Inventory
	l.setFields(inv.Driver.Version, "cuda.driver-version.", "major", "minor", "revision")
	l.setFields(inv.Driver.Version, "cuda.driver.", "major", "minor", "rev")
	l.set("cuda.driver-version.full", inv.Driver.Version)
	l.setFields(inv.CUDAVersion, "cuda.runtime-version.", "major", "minor")
	l.setFields(inv.CUDAVersion, "cuda.runtime.", "major", "minor")
	l.set("cuda.runtime-version.full", inv.CUDAVersion)
	l.set("gpu.machine", cmp.Or(strings.TrimSpace(machine), "unknown"))
	l.set("mig.strategy", strategy)
	l.set("mig.capable", strconv.FormatBool(slices.ContainsFunc(o.GPUs, func(g device.GPU) bool { return g.MIGCapable })))
	l.set("mps.capable", "false")
	if len(o.GPUs) > 0 {
		first := o.GPUs[0]
		l.set("gpu.product", first.Model)
		l.setNumber("gpu.count", len(o.GPUs))
		l.setFields(first.Arch, "gpu.compute.", "major", "minor")
		l.set("gpu.family", first.Family())
	}
	// NAME.shared sorts after NAME, so its labels replace those of the devices that are not shared.
	for _, resource := range slices.Sorted(maps.Keys(o.resources)) {
		name, renamed := strings.CutSuffix(strings.TrimPrefix(resource, resourcePrefix), ".shared")
		l.describe(name+".", o.resources[resource], renamed)
	}
	return l
}

// describe sets the labels of one resource. renamed is set if its name ends in ".shared".
func (l labels) describe(prefix string, devices []unit, renamed bool) {
	first := devices[0]
	product, memory := first.GPU.Model, first.GPU.MemoryBytes
	mig := first.MIG
	if isMixed(devices) {
		product += "-MIG-INVALID"
	} else if mig != nil {
		product, memory = product+"-MIG-"+profileLabel(mig.Profile), mig.MemoryBytes
		if mig.Multiprocessors > 0 {
			l.setNumber(prefix+"multiprocessors", mig.Multiprocessors)
			l.setNumber(prefix+"slices.gi", mig.GPUSlices)
			l.setNumber(prefix+"slices.ci", mig.ComputeSlices)
		}
		for engine, count := range mig.Engines {
			l.setNumber(prefix+"engines."+engine, count)
		}
	}
	l.set(prefix+"sharing-strategy", "none")
	if first.replicas > 0 {
		l.set(prefix+"sharing-strategy", "time-slicing")
		if !renamed {
			product += "-SHARED"
		}
	}
	l.describeMemory(prefix, devices)
	distinct := map[string]bool{}
	for _, d := range devices {
		distinct[d.UUID()] = true
	}
	l.setNumber(prefix+"count", len(distinct))
	l.setNumber(prefix+"replicas", max(1, first.replicas))
	if first.GPU.Model != "" {
		l.set(prefix+"product", product)
	}
	if memory > 0 {
		l.setNumber(prefix+"memory", int(memory>>20))
	}
}
