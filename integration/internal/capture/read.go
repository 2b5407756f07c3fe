package capture

import (
	"archive/tar"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
)

// Read loads the archive at path. An entry that was shortened to fit the archive is not
// decoded.
func Read(path string) (*Capture, error) {
	c := &Capture{Entries: map[string][]byte{}}
	err := c.unpack(path)
	if err == nil {
		err = c.decode()
	}
	if err != nil {
		return nil, fmt.Errorf("read the capture %s: %w", path, err)
	}
	return c, nil
}

func (c *Capture) unpack(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	content, err := gzip.NewReader(file)
	if err != nil {
		return err
	}
	c.Before.Files, c.After.Files = map[string]string{}, map[string]string{}
	snapshots := map[Moment]*Snapshot{Before: &c.Before, After: &c.After}
	for archive := tar.NewReader(io.LimitReader(content, MaxSize)); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		name := strings.TrimSuffix(header.Name, "/")
		if !fs.ValidPath(name) {
			return fmt.Errorf("the entry %q is not a plain relative path", header.Name)
		}
		top, rest, _ := strings.Cut(name, "/")
		snapshot := snapshots[Moment(top)]
		if header.Typeflag == tar.TypeDir {
			if snapshot != nil {
				snapshot.Folders = append(snapshot.Folders, "/"+rest)
			}
			continue
		}
		c.Entries[name], err = io.ReadAll(archive)
		if err != nil {
			return err
		}
		if snapshot != nil {
			snapshot.Files["/"+rest] = string(c.Entries[name])
		}
	}
}

func (c *Capture) decode() error {
	if err := json.Unmarshal(c.Entries[CutsEntry], &c.Cuts); err != nil {
		return fmt.Errorf("%s: %w", CutsEntry, err)
	}
	return errors.Join(
		decodeEntry(c, HostEntry, &c.Host, parseJSON),
		decodeEntry(c, Before.NodesEntry(), &c.Before.Nodes, parseJSON),
		decodeEntry(c, After.NodesEntry(), &c.After.Nodes, parseJSON),
		decodeEntry(c, DriverFilesEntry, &c.DriverFiles, parseJSON),
		decodeEntry(c, QueryEntry, &c.Query, parseJSON),
		decodeEntry(c, GPUsEntry, &c.GPUs, parseJSON),
		decodeEntry(c, ListingEntry, &c.Listing, parseJSON),
		decodeEntry(c, StepsEntry, &c.Steps, parseJSON),
		decodeEntry(c, ProbeCallsEntry, &c.ProbeCalls, ParseCalls),
		decodeEntry(c, WatcherCallsEntry, &c.WatcherCalls, ParseCalls),
	)
}

func decodeEntry[T any](c *Capture, name string, into *T, parse func(string) (T, error)) error {
	content, found := c.Entries[name]
	if !found || slices.ContainsFunc(c.Cuts, func(cut Cut) bool { return cut.Name == name }) {
		return nil
	}
	value, err := parse(string(content))
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	*into = value
	return nil
}

func parseJSON[T any](text string) (value T, err error) {
	err = json.Unmarshal([]byte(text), &value)
	return value, err
}

// ParseCalls parses lines of the form "symbol code".
func ParseCalls(text string) ([]Call, error) {
	var calls []Call
	for line := range strings.Lines(text) {
		var call Call
		if _, err := fmt.Sscan(line, &call.Symbol, &call.Code); err != nil {
			return nil, fmt.Errorf("parse the call %q: %w", line, err)
		}
		calls = append(calls, call)
	}
	return calls, nil
}
