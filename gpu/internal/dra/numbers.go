package dra

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/atomicwriter"

	"nvshim/gpu/internal/device"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// The N of a device's name gpu-N is the minor that the GPU had when the driver first saw it. A reboot
// can change the minors, while the claims and the scheduler go on using the names. So the numbers are stored.
const (
	numbersFile   = "numbers.json"
	numbersFormat = 1
)

type storedNumbers struct {
	Format int `json:"format"`
	// GPUs is keyed by UUID.
	GPUs map[string]int `json:"gpus"`
}

// storeNumbers returns the number of each GPU by its UUID, once those are on disk.
func storeNumbers(dir claim.Dir, gpus []device.GPU, records []claim.Record) (map[string]int, error) {
	path := filepath.Join(string(dir), numbersFile)
	var stored storedNumbers
	content, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(content, &stored)
	}
	if err == nil && stored.Format != numbersFormat {
		err = errors.New("it has another format")
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, problem.Causef("cannot tell which GPU has which name, because %s is unreadable (%w)", path, err).Remedyf("drain the node, and remove the file")
	}
	numbers := assignNumbers(stored.GPUs, gpus, records)
	if maps.Equal(numbers, stored.GPUs) {
		return numbers, nil
	}
	content, err = json.Marshal(storedNumbers{Format: numbersFormat, GPUs: numbers})
	if err == nil {
		err = atomicwriter.WriteFile(path, content, 0o600)
	}
	if err != nil {
		return nil, problem.Causef("cannot store the GPUs' names in %s (%w)", path, errors.Unwrap(err)).Remedyf("make room there")
	}
	return numbers, nil
}

// assignNumbers gives each new GPU its minor, or else the lowest free number. A new GPU takes over the
// number of one that is absent, unless a claim still names that one.
func assignNumbers(stored map[string]int, gpus []device.GPU, records []claim.Record) map[string]int {
	numbers := map[string]int{}
	maps.Copy(numbers, stored)
	taken := map[int]bool{}
	keep := func(uuid string) {
		if number, known := stored[uuid]; known {
			taken[number] = true
		}
	}
	for _, record := range records {
		for _, h := range slices.Concat(record.Holdings, record.Superseded) {
			keep(h.GPU)
		}
	}
	for _, gpu := range gpus {
		keep(gpu.UUID)
	}
	assign := func(uuid string, number int) {
		if _, known := numbers[uuid]; !known && !taken[number] {
			maps.DeleteFunc(numbers, func(_ string, other int) bool { return other == number })
			numbers[uuid], taken[number] = number, true
		}
	}
	for _, gpu := range gpus {
		assign(gpu.UUID, gpu.Minor)
	}
	for _, gpu := range gpus {
		lowest := 0
		for taken[lowest] {
			lowest++
		}
		assign(gpu.UUID, lowest)
	}
	return numbers
}
