package image

import (
	"archive/tar"
	"bytes"
	"context"
	_ "crypto/sha256" // go-digest finds it by registration
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path"
	"runtime"
	"time"

	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/opencontainers/go-digest"
	ocispecs "github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// Blobs is the content of an image, by digest.
type Blobs map[digest.Digest][]byte

func (b Blobs) add(mediaType string, content []byte) oci.Descriptor {
	sum := digest.FromBytes(content)
	b[sum] = content
	return oci.Descriptor{MediaType: mediaType, Digest: sum, Size: int64(len(content))}
}

// Image is an OCI image of one layer.
type Image struct {
	Manifest oci.Descriptor
	Blobs    Blobs
}

// Pack makes an image of the folder root. It adds the usual PATH to config.
func Pack(root string, config oci.ImageConfig) (Image, error) {
	var layerContent bytes.Buffer
	if err := archive.WriteDiff(context.Background(), &layerContent, "", root); err != nil {
		return Image{}, err
	}
	blobs := Blobs{}
	layer := blobs.add(oci.MediaTypeImageLayer, layerContent.Bytes())

	config.Env = append([]string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, config.Env...)
	configContent, err := json.Marshal(oci.Image{
		Platform: oci.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   config,
		RootFS:   oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{layer.Digest}},
	})
	if err != nil {
		return Image{}, err
	}
	manifest, err := json.Marshal(oci.Manifest{
		Versioned: ocispecs.Versioned{SchemaVersion: 2},
		MediaType: oci.MediaTypeImageManifest,
		Config:    blobs.add(oci.MediaTypeImageConfig, configContent),
		Layers:    []oci.Descriptor{layer},
	})
	return Image{Manifest: blobs.add(oci.MediaTypeImageManifest, manifest), Blobs: blobs}, err
}

// Registry serves images by repository name, under any tag.
type Registry map[string]Image

// ServeHTTP implements the part of the distribution API that a pull uses.
func (r Registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	parent, reference := path.Split(request.URL.Path)
	repository, kind := path.Split(path.Clean(parent))
	image := r[path.Base(repository)]
	sum := digest.Digest(reference)
	if kind == "manifests" {
		sum = image.Manifest.Digest
		w.Header().Set("Content-Type", image.Manifest.MediaType)
	}
	content, found := image.Blobs[sum]
	if !found {
		http.NotFound(w, request)
		return
	}
	w.Header().Set("Docker-Content-Digest", sum.String())
	http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(content))
}

// WriteArchive writes a file that `ctr images import` stores under name.
func (i Image) WriteArchive(file, name string) error {
	manifest := i.Manifest
	manifest.Annotations = map[string]string{"io.containerd.image.name": name}
	index, err := json.Marshal(oci.Index{Versioned: ocispecs.Versioned{SchemaVersion: 2}, Manifests: []oci.Descriptor{manifest}})
	if err != nil {
		return err
	}
	files := map[string][]byte{oci.ImageLayoutFile: []byte(`{"imageLayoutVersion":"1.0.0"}`), oci.ImageIndexFile: index}
	for sum, content := range i.Blobs {
		files["blobs/sha256/"+sum.Encoded()] = content
	}

	var buffer bytes.Buffer
	writer := tar.NewWriter(&buffer)
	for name, content := range files {
		headerErr := writer.WriteHeader(&tar.Header{Name: name, Mode: 0o444, Size: int64(len(content))})
		if _, err := writer.Write(content); err != nil || headerErr != nil {
			return errors.Join(headerErr, err)
		}
	}
	if err := writer.Close(); err != nil {
		return err
	}
	return os.WriteFile(file, buffer.Bytes(), 0o644)
}
