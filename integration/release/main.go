// Command release writes the files of a release that are derived from the built programs: the
// licence notices, the SBOM and the multi-platform images. The Makefile calls it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/sys/atomicwriter"

	"nvshim/integration/internal/notices"
)

const usage = `usage: release notices FOLDER
       release files [flags] FOLDER=SYSROOT...

Each FOLDER has the programs for one architecture. "notices" prints their licence notices.
"files" writes the images, with the glibc of each SYSROOT, the SBOM and the notices`

// release describes what is being released.
type release struct {
	// version is a semantic version, and tag is its spelling for a registry.
	version, tag, revision string
	repository, sourceURL  string
	// created is the time of the commit, so that building again gives the same bytes.
	created      time.Time
	glibcVersion string
	builds       []build
}

// build is the set of programs for one architecture, and the glibc that they were linked against.
type build struct {
	folder, sysroot string
}

func (b build) nvshim() string { return filepath.Join(b.folder, "nvshim") }

func (b build) dra() string { return filepath.Join(b.folder, "nvshim-dra") }

func (b build) programs() []string {
	return []string{filepath.Join(b.folder, "containerd-shim-nvidia-v2"), b.nvshim(), b.dra()}
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "release:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "notices":
		components, err := notices.Linked(build{folder: args[1]}.programs()...)
		if err != nil {
			return err
		}
		_, err = os.Stdout.Write(notices.Text(components))
		return err
	case len(args) > 0 && args[0] == "files":
		r, output, err := parse(args[1:])
		if err != nil {
			return err
		}
		return r.write(output)
	default:
		return errors.New(usage)
	}
}

func parse(args []string) (r release, output string, err error) {
	flags := flag.NewFlagSet("files", flag.ExitOnError)
	flags.StringVar(&output, "output", "", "the folder to write to")
	flags.StringVar(&r.version, "version", "", "the release's semantic version")
	flags.StringVar(&r.tag, "tag", "", "the images' tag")
	flags.StringVar(&r.revision, "revision", "", "the commit")
	flags.StringVar(&r.repository, "repository", "", "the image's name without a tag")
	flags.StringVar(&r.sourceURL, "source", "", "the URL of the project's source code, if it has one")
	flags.StringVar(&r.glibcVersion, "glibc", "", "the version and release of the sysroots' glibc")
	epoch := flags.Int64("epoch", 0, "the time of the commit, in seconds since 1970")
	_ = flags.Parse(args) // It exits on an error.
	r.created = time.Unix(*epoch, 0).UTC()
	for _, arg := range flags.Args() {
		folder, sysroot, found := strings.Cut(arg, "=")
		if !found {
			return release{}, "", errors.New(usage)
		}
		r.builds = append(r.builds, build{folder: folder, sysroot: sysroot})
	}
	if len(r.builds) == 0 {
		return release{}, "", errors.New(usage)
	}
	return r, output, nil
}

func (r release) write(output string) error {
	var programs []string
	for _, b := range r.builds {
		programs = append(programs, b.programs()...)
	}
	components, err := notices.Linked(programs...)
	if err != nil {
		return err
	}
	glibc, err := notices.Glibc(r.builds[0].sysroot, r.glibcVersion)
	if err != nil {
		return err
	}
	components = append(components, glibc)
	text := notices.Text(components)
	bom, err := r.sbom(components)
	if err != nil {
		return err
	}
	return errors.Join(
		r.writeImages(output, text),
		atomicwriter.WriteFile(filepath.Join(output, filepath.Base(notices.Path)), text, 0o644),
		atomicwriter.WriteFile(filepath.Join(output, "nvshim-"+r.version+".cdx.json"), bom, 0o644))
}
