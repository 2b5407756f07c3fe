package install

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/docker"
	"nvshim/cmd/internal/toolkit"
	"nvshim/internal/program"
)

// CDIFile is on a filesystem that a reboot empties, because the device numbers in the file
// are valid only until then.
const CDIFile = "/var/run/cdi/nvshim.yaml"

// CDIUnit keeps CDIFile current.
const CDIUnit = "nvshim-cdi.service"

// Options say what to install. Leaving an option out does not undo what an earlier run did.
type Options struct {
	// Containerd and Docker are the engines to set up. At most one is not nil.
	Containerd *containerd.Daemon
	Docker     *docker.Daemon
	// Shim is the absolute path of the shim.
	Shim string
	// Default selects our runtime for the containers that name none.
	Default bool
	// RestoreDefault undoes the Default of an earlier run for containerd.
	RestoreDefault bool
	// Replace allows replacing another runtime that is named nvidia.
	Replace bool
	// ReplaceAll also replaces containerd's other handlers that lead to NVIDIA's toolkit.
	ReplaceAll bool
	// EditGenerated allows editing a containerd config that the host generates from elsewhere.
	EditGenerated bool
	// OldNames links the names of NVIDIA's programs to the shim.
	OldNames bool
	// CDI installs CDIFile. Docker may need that file too.
	CDI bool
	// GenerateCDI returns the content for CDIFile.
	GenerateCDI func(context.Context) (string, error)
}

// Install returns the changes that register the runtime, without making them.
func Install(ctx context.Context, options Options) (*ChangeSet, error) {
	before, err := loadState(statePath)
	if err != nil {
		return nil, err
	}
	s := &ChangeSet{state: before, Changes: []Change{}, writesCDI: options.CDI}
	s.state.CDI = s.state.CDI || options.CDI
	switch {
	case options.Containerd != nil:
		err = s.register(ctx, options)
	case options.Docker != nil:
		err = s.setUpDocker(ctx, options)
	}
	if err != nil {
		return nil, err
	}
	if options.OldNames {
		s.addOldNames(options)
	}
	if s.writesCDI {
		content, err := options.GenerateCDI(ctx)
		if err != nil {
			return nil, err
		}
		present, err := readFile(CDIFile)
		if err != nil {
			return nil, err
		}
		s.change(CDIFile, present, &content)
	}
	return s, nil
}

func (s *ChangeSet) addOldNames(options Options) {
	names := []string{toolkit.CLI, toolkit.Hook}
	// A host that found NVIDIA's runtime would add its own handler in place of ours.
	if options.Containerd == nil || !options.Containerd.Host.AdoptsToolkit {
		names = append(names, toolkit.Runtime)
	}
	for _, name := range names {
		s.link(options.Shim, name, &s.state.Links)
	}
}

// link gives the shim another name in its folder, unless that name is taken, and lists the link in owned.
func (s *ChangeSet) link(shim, name string, owned *[]string) {
	link := filepath.Join(filepath.Dir(shim), name)
	existing := link
	if _, err := os.Lstat(link); err != nil {
		// The link could hide a program of that name in another folder on PATH.
		existing = program.Find(name)
	}
	isPlanned := slices.ContainsFunc(s.Changes, func(c Change) bool { return c.Path == link })
	if existing == "" && !isPlanned {
		s.Changes = append(s.Changes, Change{Path: link, Action: "link", linkTarget: containerd.ShimName})
	}
	if existing != "" && !isOurLink(existing) {
		s.note("%s exists, and was left alone.", existing)
	}
	// --docker and --old-names share a link, which stays until both are undone.
	isFromInstall := slices.Contains(s.state.Links, link) || (s.state.Docker != nil && slices.Contains(s.state.Docker.Links, link))
	if (existing == "" || isFromInstall) && !slices.Contains(*owned, link) {
		*owned = append(*owned, link)
	}
}

func isOurLink(path string) bool {
	target, _ := os.Readlink(path)
	return filepath.Base(target) == containerd.ShimName
}
