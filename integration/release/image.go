package main

import (
	"debug/elf"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing/fstest"
	"time"

	"github.com/distribution/reference"
	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/notices"
	"nvshim/internal/problem"
)

type imageKind struct {
	// suffix follows "nvshim" in the names of the repository and the archive.
	suffix, description string
	entrypoint          []string
	// hasDRA adds nvshim-dra, which is larger than the other programs together.
	hasDRA bool
}

var images = []imageKind{
	{"", "Installer, device plugin and DRA driver of the containerd runtime for NVIDIA GPUs", []string{"nvshim"}, true},
	{"-device-plugin", "Device plugin of the containerd runtime for NVIDIA GPUs", []string{"nvshim", "device-plugin"}, false},
}

// architecture is a CPU architecture's name in OCI, and the path at which its programs expect the loader.
type architecture struct {
	name, loader string
}

var architectures = map[elf.Machine]architecture{
	elf.EM_X86_64:  {"amd64", "lib64/ld-linux-x86-64.so.2"},
	elf.EM_AARCH64: {"arm64", "lib/ld-linux-aarch64.so.1"},
}

// driversNeeds are the parts of glibc that NVIDIA's libraries link with.
var driversNeeds = []string{"libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"}

// layers returns an image's one layer for each architecture.
func (r release) layers(kind imageKind, noticesText []byte) (map[string]image.Layer, error) {
	layers := map[string]image.Layer{}
	for _, b := range r.builds {
		root, arch, err := b.root(kind)
		if err != nil {
			return nil, err
		}
		root[notices.Path[1:]] = &fstest.MapFile{Data: noticesText, Mode: 0o644}
		layers[arch], err = image.LayerOf(root)
		if err != nil {
			return nil, err
		}
	}
	return layers, nil
}

func (r release) writeImages(output string, noticesText []byte) error {
	for _, kind := range images {
		name := r.repository + kind.suffix + ":" + r.tag
		if _, err := reference.ParseNamed(name); err != nil {
			return problem.Causef("%s is not the full name of an image (%w)", name, err).
				Remedyf("set IMAGE_REPOSITORY to a registry and a path, in lower case and without a tag")
		}
		layers, err := r.layers(kind, noticesText)
		if err != nil {
			return err
		}
		annotations := map[string]string{
			oci.AnnotationTitle:       "nvshim" + kind.suffix,
			oci.AnnotationDescription: kind.description,
			oci.AnnotationVersion:     r.version,
			oci.AnnotationRevision:    r.revision,
			oci.AnnotationCreated:     r.created.Format(time.RFC3339),
		}
		if r.sourceURL != "" {
			annotations[oci.AnnotationSource] = r.sourceURL
		}
		// Some tools show only the labels, and others only the annotations.
		config := oci.Image{Created: &r.created, Config: oci.ImageConfig{Entrypoint: kind.entrypoint, Labels: annotations}}
		packed, err := image.ForPlatforms(layers, config, annotations)
		if err != nil {
			return err
		}
		if err := packed.WriteArchive(filepath.Join(output, "nvshim"+kind.suffix+"-"+r.version+".oci.tar"), name); err != nil {
			return err
		}
	}
	return nil
}

// root returns the files of the image for one build, and its architecture. The layout is that of
// AlmaLinux, whose loader searches /usr/lib64. The files are held in memory, so that the builder's
// user, umask and clock leave no trace in the layer.
func (b build) root(kind imageKind) (fstest.MapFS, string, error) {
	nvshim, err := elf.Open(b.nvshim())
	if err != nil {
		return nil, "", err
	}
	defer nvshim.Close()
	arch, known := architectures[nvshim.Machine]
	if !known {
		return nil, "", fmt.Errorf("%s is for the unknown architecture %s", b.nvshim(), nvshim.Machine)
	}
	libraries, err := nvshim.ImportedLibraries()
	if err != nil {
		return nil, "", err
	}

	sources := map[string]string{"usr/" + arch.loader: filepath.Join(b.sysroot, arch.loader)}
	for _, program := range b.programs() {
		if program != b.dra() || kind.hasDRA {
			sources["usr/bin/"+filepath.Base(program)] = program
		}
	}
	for _, library := range slices.Concat(libraries, driversNeeds) {
		sources["usr/lib64/"+library] = filepath.Join(b.sysroot, "lib64", library)
	}
	root := fstest.MapFS{
		"lib":            {Data: []byte("usr/lib"), Mode: fs.ModeSymlink | 0o777},
		"lib64":          {Data: []byte("usr/lib64"), Mode: fs.ModeSymlink | 0o777},
		"etc/ld.so.conf": {Data: []byte("include /etc/ld.so.conf.d/*.conf\n"), Mode: 0o644},
	}
	// The runtime adds the driver to these folders. Those that are only implied are read-only.
	for _, folder := range []string{"etc", "usr", "usr/bin", "usr/lib", "usr/lib64", "usr/share"} {
		root[folder] = &fstest.MapFile{Mode: fs.ModeDir | 0o755}
	}
	for name, source := range sources {
		content, err := os.ReadFile(source)
		if err != nil {
			return nil, "", err
		}
		root[name] = &fstest.MapFile{Data: content, Mode: 0o755}
	}
	return root, arch.name, nil
}
