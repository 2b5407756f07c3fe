package pluginconfig

import (
	"cmp"
	"path/filepath"

	"github.com/spf13/pflag"

	"nvshim/gpu"
	"nvshim/gpu/deviceplugin"
	"nvshim/internal/claim"
	"nvshim/internal/problem"
)

// DefaultDRAListen differs from DefaultListen, because a host can divide its GPUs between the two.
const DefaultDRAListen = "127.0.0.1:9437"

const hostCgroups = "/sys/fs/cgroup"

// DRA is what the DRA driver's flags say.
type DRA struct {
	Node                                deviceplugin.Config
	Options                             claim.Options
	NodeName, KubeletRoot, HostSettings string
}

// DRAFlags holds the DRA driver's flags. Those about health and exclusions are the device plugin's.
type DRAFlags struct {
	flags                   *Flags
	dra                     DRA
	fallback, pluginsFolder string
}

// DefineDRA adds the flags to set.
func DefineDRA(set *pflag.FlagSet) *DRAFlags {
	f := &DRAFlags{flags: newFlags()}
	own := pflag.NewFlagSet("", pflag.ContinueOnError)
	for _, name := range []string{"exclude-devices", "dp-disable-healthchecks", "dp-enable-healthchecks", "probe-interval", "health-file", "status-file"} {
		own.AddFlag(f.flags.set.Lookup(name))
	}
	options := &f.dra.Options
	own.StringVar(&f.dra.NodeName, "node-name", "", "the name of this node in the cluster")
	own.BoolVar(&options.Sharing, "sharing", false, "let claims ask for a part of a GPU's memory")
	own.StringVar(&f.fallback, "sharing-fallback", "whole", "how to offer a device that cannot enforce shares: whole or scheduling-only")
	own.StringVar(&f.dra.KubeletRoot, "kubelet-root", "/var/lib/kubelet", "the value of kubelet's --root-dir")
	own.StringVar(&f.pluginsFolder, "device-plugins-folder", gpu.DefaultKubeletDir, "where kubelet meets device plugins")
	own.StringVar(&options.CDIFolder, "cdi-folder", "/var/run/cdi", "the folder for the claims' CDI files")
	own.StringVar(&f.flags.config.Listen, "listen", DefaultDRAListen, `the address of /metrics and /healthz, or "" for none`)
	own.StringVar(&f.dra.HostSettings, "host-settings", "", "where a driver in a pod sees the host's config.toml")
	own.StringVar(&options.HostState, "host-state", "", "where a driver in a pod sees the host's /run/containerd-shim-nvidia")
	own.StringVar(&options.Cgroups, "host-cgroups", hostCgroups, "where a driver in a pod sees the host's "+hostCgroups)
	own.StringVar(&options.HostPrograms, "host-programs", "", "for a driver in a pod, the host's folder of the shim and nvshim")
	f.flags.set = own
	set.AddFlagSet(own)
	return f
}

// Config completes the parsed flags from the environment.
func (f *DRAFlags) Config(getenv func(string) string) (DRA, error) {
	if err := f.flags.addVariables(getenv); err != nil {
		return DRA{}, err
	}
	if err := cmp.Or(f.check(), f.flags.checkChoices(), f.flags.addExclusions(), f.flags.addXids()); err != nil {
		return DRA{}, err
	}
	dra := f.dra
	dra.Node, dra.Options.SchedulingOnly = f.flags.config, f.fallback == "scheduling-only"
	dra.Node.KubeletSocket = filepath.Join(f.pluginsFolder, "kubelet.sock")
	dra.Node.PodResourcesSocket = filepath.Join(dra.KubeletRoot, "pod-resources", "kubelet.sock")
	dra.Node.LabelsFile = ""
	return dra, nil
}

func (f *DRAFlags) check() error {
	options := f.dra.Options
	inPod := options.HostPrograms != ""
	switch {
	case f.dra.NodeName == "":
		return problem.Causef("the node's name is not known").Remedyf("set NODE_NAME or --node-name")
	case inPod != (options.HostState != "") || inPod != (f.dra.HostSettings != "") || (inPod && options.Cgroups == hostCgroups):
		return problem.Causef("a driver in a pod needs all of --host-programs, --host-state, --host-cgroups and --host-settings").Remedyf("set all four, or none")
	case inPod && !filepath.IsAbs(options.HostPrograms):
		return f.flags.badValue("host-programs", options.HostPrograms, "an absolute path")
	case !filepath.IsAbs(f.dra.KubeletRoot):
		return f.flags.badValue("kubelet-root", f.dra.KubeletRoot, "an absolute path")
	default:
		return f.flags.checkChoice("sharing-fallback", []string{f.fallback}, "whole", "scheduling-only")
	}
}
