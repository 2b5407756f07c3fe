package capture

import (
	"encoding/csv"
	"fmt"
	"strconv"
	"strings"
)

// GPUQuery is the argument of nvidia-smi that, with --format=csv, prints what
// ParseGPUs reads.
const GPUQuery = "--query-gpu=index,uuid,name,pci.bus_id,memory.total,compute_cap,persistence_mode,mig.mode.current"

// GPU is a GPU as nvidia-smi describes it. A field has its zero value if nvidia-smi does not
// report it.
type GPU struct {
	Index int    `json:"index"`
	UUID  string `json:"uuid"`
	Name  string `json:"name"`
	// BusID is in nvidia-smi's format, for example 00000000:3B:00.0.
	BusID             string `json:"busID"`
	MemoryMiB         uint64 `json:"memoryMiB"`
	ComputeCapability string `json:"computeCapability"`
	Persistent        bool   `json:"persistent"`
	MIGCapable        bool   `json:"migCapable"`
	MIGEnabled        bool   `json:"migEnabled"`
}

// ParseGPUs parses nvidia-smi's output for GPUQuery. The first line must be the header.
func ParseGPUs(text string) ([]GPU, error) {
	reader := csv.NewReader(strings.NewReader(text))
	reader.TrimLeadingSpace, reader.FieldsPerRecord = true, strings.Count(GPUQuery, ",")+1
	rows, err := reader.ReadAll()
	if err != nil {
		return nil, fmt.Errorf("parse nvidia-smi's table: %w", err)
	}
	var gpus []GPU
	for _, row := range rows[min(1, len(rows)):] {
		for i, cell := range row {
			// For a value that is not available, nvidia-smi prints a reason such as [N/A].
			if strings.HasPrefix(cell, "[") {
				row[i] = ""
			}
		}
		gpu := GPU{
			UUID: row[1], Name: row[2], BusID: row[3], ComputeCapability: row[5],
			Persistent: row[6] == "Enabled", MIGCapable: row[7] != "", MIGEnabled: row[7] == "Enabled",
		}
		gpu.Index, err = strconv.Atoi(row[0])
		if err == nil && row[4] != "" {
			gpu.MemoryMiB, err = strconv.ParseUint(strings.TrimSuffix(row[4], " MiB"), 10, 64)
		}
		if err != nil {
			return nil, fmt.Errorf("parse nvidia-smi's table: %w", err)
		}
		gpus = append(gpus, gpu)
	}
	return gpus, nil
}

// Field is a line of `nvidia-smi -q`, with the lines that are indented under it.
type Field struct {
	Name   string  `json:"name"`
	Value  string  `json:"value,omitempty"`
	Fields []Field `json:"fields,omitempty"`
}

// ParseQuery parses the output of `nvidia-smi -q`.
func ParseQuery(text string) []Field {
	var lines []string
	for line := range strings.Lines(text) {
		if strings.TrimSpace(line) != "" && !strings.HasPrefix(line, "====") {
			lines = append(lines, line)
		}
	}
	return parseFields(lines)
}

func parseFields(lines []string) []Field {
	indent := func(line string) int { return len(line) - len(strings.TrimLeft(line, " ")) }
	var fields []Field
	for len(lines) > 0 {
		end := 1
		for end < len(lines) && indent(lines[end]) > indent(lines[0]) {
			end++
		}
		// The colons of a heading such as "GPU 00000000:3B:00.0" have no space after them.
		name, value, _ := strings.Cut(lines[0], ": ")
		fields = append(fields, Field{Name: strings.TrimSpace(name), Value: strings.TrimSpace(value), Fields: parseFields(lines[1:end])})
		lines = lines[end:]
	}
	return fields
}
