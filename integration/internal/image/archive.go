package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	_ "crypto/sha256" // go-digest finds it by registration
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path"
	"runtime"
	"slices"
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

// Image is an OCI image of one layer, or an index of such images.
type Image struct {
	Manifest oci.Descriptor
	Blobs    Blobs
}

// Layer is the content of an image's only layer.
type Layer struct {
	mediaType string
	content   []byte
	// diffID is the digest of the uncompressed content.
	diffID digest.Digest
}

// LayerOf makes a compressed layer, for an image that is meant for a registry.
func LayerOf(files fs.FS) (Layer, error) {
	var content bytes.Buffer
	compressor, digester := gzip.NewWriter(&content), digest.Canonical.Digester()
	writer := tar.NewWriter(io.MultiWriter(compressor, digester.Hash()))
	err := errors.Join(writer.AddFS(files), writer.Close(), compressor.Close())
	return Layer{mediaType: oci.MediaTypeImageLayerGzip, content: content.Bytes(), diffID: digester.Digest()}, err
}

// Pack makes an image of the folder root. It adds the usual PATH to config.
func Pack(root string, config oci.ImageConfig) (Image, error) {
	var content bytes.Buffer
	if err := archive.WriteDiff(context.Background(), &content, "", root); err != nil {
		return Image{}, err
	}
	layer := Layer{mediaType: oci.MediaTypeImageLayer, content: content.Bytes(), diffID: digest.FromBytes(content.Bytes())}
	blobs := Blobs{}
	manifest, err := blobs.addImage(layer, oci.Image{Platform: oci.Platform{OS: "linux", Architecture: runtime.GOARCH}, Config: config}, nil)
	return Image{Manifest: manifest, Blobs: blobs}, err
}

// ForPlatforms makes a multi-platform image from a layer for each architecture. It adds the usual
// PATH to config, and puts the annotations on the index and on each manifest.
func ForPlatforms(layers map[string]Layer, config oci.Image, annotations map[string]string) (Image, error) {
	blobs := Blobs{}
	index := oci.Index{Versioned: ocispecs.Versioned{SchemaVersion: 2}, MediaType: oci.MediaTypeImageIndex, Annotations: annotations}
	for _, architecture := range slices.Sorted(maps.Keys(layers)) {
		platform := oci.Platform{OS: "linux", Architecture: architecture}
		config.Platform = platform
		manifest, err := blobs.addImage(layers[architecture], config, annotations)
		if err != nil {
			return Image{}, err
		}
		manifest.Platform = &platform
		index.Manifests = append(index.Manifests, manifest)
	}
	content, err := json.Marshal(index)
	return Image{Manifest: blobs.add(oci.MediaTypeImageIndex, content), Blobs: blobs}, err
}

// addImage stores an image for one platform, and returns its manifest.
func (b Blobs) addImage(layer Layer, config oci.Image, annotations map[string]string) (oci.Descriptor, error) {
	config.Config.Env = append([]string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, config.Config.Env...)
	config.RootFS = oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{layer.diffID}}
	configContent, err := json.Marshal(config)
	if err != nil {
		return oci.Descriptor{}, err
	}
	manifest, err := json.Marshal(oci.Manifest{
		Versioned:   ocispecs.Versioned{SchemaVersion: 2},
		MediaType:   oci.MediaTypeImageManifest,
		Config:      b.add(oci.MediaTypeImageConfig, configContent),
		Layers:      []oci.Descriptor{b.add(layer.mediaType, layer.content)},
		Annotations: annotations,
	})
	return b.add(oci.MediaTypeImageManifest, manifest), err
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
	for _, name := range slices.Sorted(maps.Keys(files)) {
		content := files[name]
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
