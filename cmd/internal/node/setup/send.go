package setup

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/cmd/internal/node/hostns"
	"nvshim/cmd/internal/systemd"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// exchangeFolder holds the lock, and each request until its result has been read.
const exchangeFolder = "/run/nvshim-installer"

// Send has the host carry out a request with this pod's release of the programs, and waits for the result.
func Send(request Request) Result {
	var result Result
	// The folder is opened here, because the image's paths mean nothing on the host.
	image, err := os.OpenRoot(program.OwnFolder())
	if err == nil {
		defer image.Close()
		err = hostns.Do(func() error { return request.send(image, &result) })
	}
	if err != nil {
		result.Failure = err.Error()
	}
	return result
}

func (r Request) send(image *os.Root, result *Result) error {
	if !systemd.IsRunning() {
		return problem.Causef("this node does not run systemd, so the installer cannot restart containerd").
			Remedyf("build the runtime into the node's image, and use the chart nvshim-device-plugin")
	}
	id := rand.Text()
	path := filepath.Join(exchangeFolder, id+".json")
	defer os.Remove(path)
	defer r.removeStaged(id)
	programs, err := r.prepare(image, id, path)
	if err != nil {
		return err
	}
	// With the type oneshot, systemd-run returns when the program has ended.
	unit := "nvshim-installer-" + id
	output, err := hostns.Command("systemd-run", "--quiet", "--collect", "--service-type=oneshot", "--unit="+unit,
		filepath.Join(programs, nvshimName), "node", "serve", path).CombinedOutput()
	if err != nil {
		return problem.Causef("nvshim did not finish on the host (%w: %s)", err, strings.Join(strings.Fields(string(output)), " ")).
			Remedyf("read journalctl --unit 'nvshim-installer-*' there, and check that programs may run from %s", r.Folder)
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(content, result)
}

// prepare writes the request to path, and returns the host's folder with the programs that are to serve it.
func (r Request) prepare(image *os.Root, id, path string) (string, error) {
	// This waits for the work that a killed pod has left running.
	lock, err := lockHost(0)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	abandoned, _ := filepath.Glob(exchangeFolder + "/*.json")
	for _, file := range abandoned {
		_ = os.Remove(file)
	}
	programs, err := r.stage(image, id)
	if err != nil {
		return "", problem.Causef("cannot copy the programs to %s (%w)", r.Folder, err).
			Remedyf("set installer.hostFolder to a folder that is writable and has room")
	}
	content, err := json.Marshal(r)
	return programs, errors.Join(err, os.WriteFile(path, content, 0o600))
}

// lockHost waits until no other process is changing the host, unless flags has LOCK_NB. Closing the
// file releases the lock.
func lockHost(flags int) (*os.File, error) {
	if err := os.MkdirAll(exchangeFolder, 0o700); err != nil {
		return nil, err
	}
	folder, err := os.Open(exchangeFolder)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(folder.Fd()), unix.LOCK_EX|flags); err != nil {
		return nil, errors.Join(err, folder.Close())
	}
	return folder, nil
}
