package pluginconfig

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"nvshim/gpu/deviceplugin"
	"nvshim/internal/problem"
)

// pollInterval is the time between two readings of the config file. Reading the path again follows
// every way of replacing a file, including a ConfigMap's swap of a link higher up in the path.
const pollInterval = 500 * time.Millisecond

// reload is withFile for a running plugin, to which an empty file is more likely the remains of
// a failed write than a request to drop every restriction.
func (f *Flags) reload(content []byte) (deviceplugin.Config, []string, error) {
	if len(bytes.TrimSpace(content)) == 0 {
		return deviceplugin.Config{}, nil, problem.Causef("%s is empty", f.configFile).Remedyf(`to use the defaults, write "version: v1"`)
	}
	return f.withFile(content)
}

// Watch sends an update when the config file has changed, and for each signal on hangups, until
// ctx ends. Config must have succeeded before. Without a config file, the result is nil.
func (f *Flags) Watch(ctx context.Context, hangups <-chan os.Signal) <-chan deviceplugin.Update {
	if f.configFile == "" {
		return nil
	}
	updates := make(chan deviceplugin.Update)
	go f.watch(ctx, hangups, updates)
	return updates
}

func (f *Flags) watch(ctx context.Context, hangups <-chan os.Signal, updates chan<- deviceplugin.Update) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	reported := reading{content: f.firstContent}
	previous := reported
	for {
		var current reading
		select {
		case <-ctx.Done():
			return
		case <-hangups:
			current = readFile(f.configFile)
		case <-ticker.C:
			current = readFile(f.configFile)
			if current.err == nil && !current.equal(reported) {
				current.err = checkClosed(f.configFile)
			}
			// The first lines of a file can be valid by themselves, so a change counts only
			// once two readings in a row agree.
			settled := current.equal(previous)
			previous = current
			if !settled || current.equal(reported) {
				continue
			}
		}
		reported = current
		select {
		case updates <- f.update(current):
		case <-ctx.Done():
		}
	}
}

func (f *Flags) update(r reading) deviceplugin.Update {
	if r.err != nil {
		return deviceplugin.Update{Err: r.err}
	}
	config, warnings, err := f.reload(r.content)
	logWarnings(warnings)
	return deviceplugin.Update{Config: config, Err: err}
}

// reading is the config file at one moment. Its content does not count if err is set.
type reading struct {
	content []byte
	err     error
}

func (r reading) equal(other reading) bool {
	if r.err != nil && other.err != nil {
		return r.err.Error() == other.err.Error()
	}
	return r.err == nil && other.err == nil && bytes.Equal(r.content, other.content)
}

func readFile(path string) reading {
	var content []byte
	file, err := openRegular(path)
	if err == nil {
		defer file.Close()
		content, err = io.ReadAll(file)
	}
	if err != nil {
		return reading{err: problem.Causef("cannot read the config file (%w)", err).Remedyf("make %s a readable file", path)}
	}
	return reading{content: content}
}

// openRegular refuses a pipe, which can serve as the config file at the start but only once.
func openRegular(path string) (*os.File, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	return os.Open(path)
}

// checkClosed fails while a process has the file open for writing. The kernel refuses a read lease
// with EAGAIN in that case. Other errors mean that it does not tell, as for another user's file.
func checkClosed(path string) error {
	file, err := openRegular(path)
	if err != nil {
		return err
	}
	// Closing the file ends the lease.
	defer file.Close()
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if errors.Is(err, unix.EAGAIN) {
		return problem.Causef("%s is still open for writing", path).Remedyf("close it, or send SIGHUP to load it as it is")
	}
	return nil
}
