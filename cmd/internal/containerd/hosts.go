package containerd

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"nvshim/cmd/internal/systemd"
	"nvshim/internal/program"
)

// DefaultConfig is the file that containerd reads unless it is told otherwise.
const DefaultConfig = "/etc/containerd/config.toml"

// DefaultKubeletRoot is kubelet's folder unless it is told otherwise.
const DefaultKubeletRoot = "/var/lib/kubelet"

// Generator says how a host produces containerd's main config file.
type Generator int

const (
	// NotGenerated means that the file is the operator's, so an edit of it lasts.
	NotGenerated Generator = iota
	// GoTemplate means that the host renders a Go template beside the file, if there is one.
	GoTemplate
	// ShellTemplate means that the host replaces the ${VARIABLES} in the TOML file Host.Source.
	ShellTemplate
	// DropIns means that the host merges or imports the *.toml files in the folder Host.Source.
	DropIns
	// Remote means that the file's source is not on the node. Host.Source describes it in words.
	Remote
)

// Host is a kind of node, as far as it decides how containerd is configured and restarted.
type Host struct {
	// Name is empty for a host that this package does not know.
	Name string
	// Config and Program are where the host keeps containerd's main config file and executable.
	// An empty Program is looked for on PATH.
	Config, Program string
	// Marker is a file that tells this host from the others that use DefaultConfig.
	Marker string
	// Units are the systemd units that may run containerd. The first is assumed if none is enabled.
	Units []string
	// KubeletRoot is kubelet's --root-dir, which holds the pod-resources socket. The folder for
	// device plugins is under DefaultKubeletRoot on every host.
	KubeletRoot string

	Generator Generator
	Source    string
	// AdoptsToolkit means that the host adds a handler named nvidia if it finds NVIDIA's runtime.
	AdoptsToolkit bool
	// Caveat is a sentence to show after an edit.
	Caveat string
}

// rancherConfig is where k3s and RKE2 write containerd's config, within their data folder.
const rancherConfig = "/agent/etc/containerd/config.toml"

var microK8s = Host{
	Name: "MicroK8s", Config: "/var/snap/microk8s/current/args/containerd.toml", Program: program.MicroK8sContainerd,
	Units: []string{"snap.microk8s.daemon-containerd"}, KubeletRoot: "/var/snap/microk8s/common/var/lib/kubelet",
	Generator: ShellTemplate, Source: "/var/snap/microk8s/current/args/containerd-template.toml",
}

// ownContainerd lists the hosts that bring their own containerd, and are known by its config file.
var ownContainerd = []Host{
	{
		Name: "k3s", Config: "/var/lib/rancher/k3s" + rancherConfig, Program: program.K3sContainerd,
		Units: []string{"k3s", "k3s-agent"}, KubeletRoot: DefaultKubeletRoot, Generator: GoTemplate, AdoptsToolkit: true,
	},
	{
		Name: "RKE2", Config: "/var/lib/rancher/rke2" + rancherConfig, Program: program.RKE2Containerd,
		Units: []string{"rke2-server", "rke2-agent"}, KubeletRoot: DefaultKubeletRoot, Generator: GoTemplate, AdoptsToolkit: true,
	},
	microK8s,
	{
		Name: "k0s", Config: "/etc/k0s/containerd.toml", Program: program.K0sContainerd,
		Units: []string{"k0sworker", "k0scontroller"}, KubeletRoot: "/var/lib/k0s/kubelet",
		Generator: DropIns, Source: "/etc/k0s/containerd.d",
		Caveat: "k0s watches that folder, and may restart containerd by itself within seconds. Containers keep running.",
	},
}

// systemContainerd lists the hosts that run the unit containerd with DefaultConfig, and are known
// by their Marker. The first match counts. Docker's package needs no entry, because its config
// differs only in that it disables CRI.
var systemContainerd = []Host{
	{
		Name: "EKS", Marker: "/etc/systemd/system/nodeadm-config.service",
		Generator: Remote, Source: "spec.containerd.config in the node's NodeConfig", AdoptsToolkit: true,
	},
	{Name: "AKS", Marker: "/opt/azure/containers"},
	{Name: "GKE", Marker: "/home/kubernetes/bin/kubelet", Caveat: "A GKE node may write this file anew when it boots, so run this command after each boot."},
	{Name: "kind", Marker: "/kind/version"},
	{Name: "kubeadm", Marker: DefaultKubeletRoot + "/kubeadm-flags.env"},
}

// hostOf returns the host whose containerd reads the given main config file.
func hostOf(config string) Host {
	content, _ := os.ReadFile(config)
	firstLine, _, _ := strings.Cut(string(content), "\n")
	for _, host := range ownContainerd {
		name := strings.ToLower(host.Name)
		// k3s and RKE2 can have any data folder, and name themselves in the file's first line.
		isMoved := host.Generator == GoTemplate && strings.HasSuffix(config, rancherConfig) &&
			(strings.HasSuffix(config, "/"+name+rancherConfig) || strings.Contains(firstLine, name))
		if config != host.Config && !isMoved {
			continue
		}
		// The operator takes the file over from k0s by removing this line.
		if host.Generator == DropIns && content != nil && firstLine != "# k0s_managed=true" {
			host.Generator, host.Caveat = NotGenerated, ""
		}
		return host
	}

	var host Host
	for _, known := range systemContainerd {
		if config == DefaultConfig && exists(known.Marker) {
			host = known
			break
		}
	}
	host.Units, host.KubeletRoot = []string{"containerd"}, DefaultKubeletRoot
	if host.Generator == NotGenerated && warnsAgainstEdits(content) {
		host.Generator, host.Source = Remote, "the source of "+config
	}
	return host
}

// warnsAgainstEdits reports whether a file's opening comments say that an edit would not last.
func warnsAgainstEdits(content []byte) bool {
	return regexp.MustCompile(`(?i)\A\s*(#.*\s*)*?#.*(do not edit|be overwritten)`).Match(content)
}

// withoutRevision returns a path in MicroK8s's data folder in the form that outlasts a refresh of
// the snap. It returns any other path as it is.
func withoutRevision(path string) string {
	return regexp.MustCompile(`^/var/snap/microk8s/x?\d+/`).ReplaceAllString(path, "/var/snap/microk8s/current/")
}

// enabledUnit returns the one of the host's units that starts at boot, or "".
func (h Host) enabledUnit() string {
	for _, unit := range h.Units {
		if systemd.IsEnabled(unit + ".service") {
			return unit
		}
	}
	return ""
}

// IsConfined reports whether containerd runs in a strict snap, which cannot see the host's programs.
func (h Host) IsConfined() bool {
	metadata, _ := os.ReadFile("/snap/microk8s/current/meta/snap.yaml")
	return h.Name == microK8s.Name && regexp.MustCompile(`(?m)^confinement: *strict`).Match(metadata)
}

// Render replaces the variables in a ShellTemplate. MicroK8s chooses the snapshotter at each start,
// but no check depends on that choice.
func (h Host) Render(template string) string {
	return strings.NewReplacer(
		"${RUNTIME}", "runc", "${RUNTIME_TYPE}", RuncType, "${SNAPSHOTTER}", "overlayfs",
		"${SNAP}", filepath.Dir(filepath.Dir(h.Program)), "${SNAP_DATA}", filepath.Dir(filepath.Dir(h.Config)),
	).Replace(template)
}

// PodResourcesSocket returns the path of kubelet's pod-resources API, or "" if the usual path leads there.
func (h Host) PodResourcesSocket() string {
	target, _ := filepath.EvalSymlinks(DefaultKubeletRoot)
	if h.KubeletRoot == DefaultKubeletRoot || h.KubeletRoot == target {
		return ""
	}
	return h.KubeletRoot + "/pod-resources/kubelet.sock"
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
