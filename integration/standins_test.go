//go:build integration && conformance

package integration

import (
	"net"
	"net/http"
	"os"
	"path"
	"runtime"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"nvshim/integration/internal/image"
	"nvshim/integration/internal/node"
	"nvshim/integration/internal/shell"
)

const registry = "localhost:5000"

// serveStandIns runs a registry, on the sandbox's loopback, with images that do
// what the outside suites expect of the public ones. critest pulls from there but
// then asks for the public names, so they are also imported under those.
func (h *host) serveStandIns() {
	h.Helper()
	root := h.busyboxRoot()
	pack := func(user string, command ...string) image.Image {
		packed, err := image.Pack(root, ocispec.ImageConfig{User: user, Cmd: command})
		h.NoError(err)
		return packed
	}
	plain := pack("", "sh")
	passwd := h.read(root + "/etc/passwd")
	h.write(root+"/etc/passwd", passwd+"default-user:x:1000:1000::/:/bin/sh\n")
	withUser := pack("1000", "sh")
	h.write(root+"/etc/passwd", passwd)

	const e2e, criTools = "registry.k8s.io/e2e-test-images/", "gcr.io/k8s-staging-cri-tools/"
	images := image.Registry{}
	for name, standIn := range map[string]image.Image{
		e2e + "busybox:1.29-2": plain,
		e2e + "nginx:1.14-2":   pack("", "nginx", "80", "master process"),
		e2e + "httpd:2.4.39-4": pack("", "sh", "-c", "echo httpd; exec httpd -f -h /www"),
		e2e + "nonewprivs:1.3": pack("", "effective-uid"),
		criTools + "hostnet-nginx-" + runtime.GOARCH + ":latest": pack("", "nginx", "12003"),
		criTools + "test-image-predefined-group:latest":          withUser,
		"ghcr.io/containerd/volume-copy-up:2.2":                  plain,
		"ghcr.io/containerd/volume-ownership:2.1":                plain,
	} {
		repository, _, _ := strings.Cut(path.Base(name), ":")
		images[repository] = standIn
		h.NoError(node.ImportImage(criNamespace, name, standIn))
	}
	listener, err := net.Listen("tcp", "127.0.0.1:5000")
	h.NoError(err)
	h.Cleanup(func() { _ = listener.Close() })
	go func() { _ = http.Serve(listener, images) }()
}

func (h *host) busyboxRoot() string {
	h.Helper()
	root := h.copyOfDebian()
	for _, program := range []string{"busybox", "pgrep", "ipcs"} {
		h.NoError(image.AddProgram(root, program), "conformance needs the packages that docs/compatibility.md lists")
	}
	for applet := range strings.FieldsSeq(h.must("busybox", "--list")) {
		if file := root + "/usr/bin/" + applet; applet != "busybox" && applet != "pgrep" && applet != "ipcs" {
			h.NoError(os.RemoveAll(file))
			h.NoError(os.Link(root+"/usr/bin/busybox", file))
		}
	}
	h.write(root+"/usr/bin/nginx", "#!/bin/sh\necho $$ >/var/run/nginx.pid\ntrap exit TERM\nhttpd -f -p $1 -h /www &\nwait\n")
	// The public image's nc ends on SIGTERM even as PID 1.
	h.write(root+"/usr/bin/nc", "#!/bin/sh\ntrap 'exit 143' TERM\nbusybox nc \"$@\" &\nwait $!\n")
	h.write(root+"/www/index.html", "stand-in\n")
	h.write(root+"/etc/passwd", "root:x:0:0:root:/root:/bin/sh\nsys:x:3:3::/:/bin/false\nwww-data:x:33:33::/www:/bin/false\nnobody:x:65534:65534::/:/bin/false\n")
	h.write(root+"/etc/group", "root:x:0:\nsys:x:3:\nwheel:x:10:root\nwww-data:x:33:\ndefault-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\nnogroup:x:65534:\n")
	h.NoError(shell.Compile(root+"/usr/bin/effective-uid", `#include <stdio.h>
		#include <unistd.h>
		int main(void) { printf("Effective uid: %d\n", geteuid()); }`))
	h.NoError(os.Chmod(root+"/usr/bin/effective-uid", 0o755|os.ModeSetuid))
	h.NoError(shell.Copy(root+"/usr/bin/passwd", root+"/usr/bin/effective-uid"))
	h.NoError(os.Chmod(root+"/usr/bin/passwd", 0o755|os.ModeSetuid))
	h.write(root+"/usr/bin/bash", "#!/bin/sh\nexec sh \"$@\"\n")
	for _, mountPoint := range []string{"/proc", "/sys", "/dev"} {
		h.NoError(os.Mkdir(root+mountPoint, 0o755))
	}
	h.NoError(image.Ldconfig(root))
	return root
}
