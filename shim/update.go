package shim

import (
	"encoding/json"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"nvshim/internal/problem"
	"nvshim/shim/internal/runcargs"
)

// dropDeviceRules takes the device rules out of an update, and puts the rest on this process's
// stdin. It returns the arguments with which the runtime reads them from there.
//
// runc ignores the rules in an update, but crun applies them. Engines send those of the spec as
// it was before the bundle was edited, so the update would undo the edits.
func dropDeviceRules(call runcargs.Call, args []string) ([]string, error) {
	var content []byte
	var err error
	if call.Resources == "-" {
		content, err = io.ReadAll(os.Stdin)
	} else {
		content, err = os.ReadFile(call.Resources)
	}
	// The fields stay undecoded, so that those newer than our copy of the runtime spec survive.
	var resources map[string]json.RawMessage
	if err == nil {
		err = json.Unmarshal(content, &resources)
	}
	if err != nil {
		return nil, problem.Causef("cannot read the resources of the update (%w)", err).Remedyf("pass a JSON object like linux.resources in a spec")
	}
	delete(resources, "devices")
	content, err = json.Marshal(resources)
	if err == nil {
		err = replaceStdin(content)
	}
	if err != nil {
		return nil, fmt.Errorf("pass the resources on: %w", err)
	}
	return call.WithResourcesOnStdin(args), nil
}

// replaceStdin uses a file in memory, because a pipe could fill up before the runtime reads it.
func replaceStdin(content []byte) error {
	fd, err := unix.MemfdCreate("resources", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "resources")
	defer file.Close()
	if _, err := file.WriteAt(content, 0); err != nil {
		return err
	}
	return unix.Dup3(fd, unix.Stdin, 0)
}
