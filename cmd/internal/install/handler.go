package install

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/program"
)

const handlerName = containerd.HandlerName

// handlers maps the name of each handler to its settings.
type handlers = map[string]containerd.Handler

// inherited lists the settings that mean the same to our shim as to containerd's. SystemdCgroup is
// missing, because the shim infers it from each container's cgroup path.
var inherited = []string{
	"base_runtime_spec", "cgroup_writable", "cni_conf_dir", "cni_max_conf_num", "container_annotations", "pod_annotations", "snapshotter",
	"privileged_without_host_devices", "privileged_without_host_devices_all_devices_allowed",
	containerd.BinaryName, "options NoPivotRoot", "options NoNewKeyring", "options Root", "options ShimCgroup",
	"options IoUid", "options IoGid", "options CriuWorkPath",
}

// design works out the settings of our handlers.
type design struct {
	// base is the config without our edits.
	base    containerd.Effective
	version containerd.Version
	// shim and containerdProgram are absolute paths.
	shim, containerdProgram string
	// defaultHandler is the name of the default handler afterwards.
	defaultHandler string
}

// newHandler returns a handler of our own type, under which a pod runs as it did before. A handler
// that replaces another inherits that one's settings. A new one, or one that becomes the default,
// inherits those of the default handler.
func (d design) newHandler(name string) containerd.Handler {
	all := d.base.Handlers()
	replaced, oldDefault := all[name], all[d.base.DefaultHandler()]
	handler := containerd.Handler{"runtime_type": strconv.Quote(containerd.RuntimeType)}
	if !replaced.HasRuncType() || name == d.defaultHandler {
		d.inherit(handler, oldDefault, inherited...)
	}
	// The OCI runtime of the default handler is the one that is known to work on this host.
	if replaced.NamesToolkit() {
		d.inherit(handler, oldDefault, containerd.BinaryName)
	}
	d.inherit(handler, replaced, inherited...)

	// If NVIDIA's tools write their handler again, containerd merges it into ours, and only the path
	// still selects our shim.
	if !d.isShimOnPath() || replaced.NamesToolkit() {
		handler["runtime_path"] = strconv.Quote(d.shim)
	}
	return handler
}

// isShimOnPath reports whether containerd finds the shim by itself, on the PATH of a systemd service.
func (d design) isShimOnPath() bool {
	return slices.Contains(program.UsualFolders(), filepath.Dir(d.shim))
}

func (d design) inherit(handler, source containerd.Handler, settings ...string) {
	if !source.HasRuncType() {
		return
	}
	for _, setting := range settings {
		value, isSet := source[setting]
		isNeedless := setting == containerd.BinaryName && (source.NamesToolkit() || d.isUsualRunc(source.Text(setting)))
		if isSet && !isNeedless {
			handler[setting] = value
		}
	}
}

// isUsualRunc reports whether the shim would run the given program anyway, whatever the order of
// the folders on containerd's PATH.
func (d design) isUsualRunc(name string) bool {
	named, err := os.Stat(name)
	if err != nil {
		return name == "runc"
	}
	found := slices.Collect(program.All("runc", filepath.Dir(d.containerdProgram)))
	return len(found) > 0 && !slices.ContainsFunc(found, func(path string) bool {
		other, err := os.Stat(path)
		return err != nil || !os.SameFile(named, other)
	})
}

// underRuncType returns a handler that runs our shim under containerd's own type. containerd looks
// at the options and the features of such a handler when it answers kubelet.
func (d design) underRuncType(handler containerd.Handler) containerd.Handler {
	// Under its own type, containerd would silently drop the options in the operator's file.
	if handler["options ConfigPath"] != "" {
		return handler
	}
	handler = maps.Clone(handler)
	if handler.RunsOurShim() && handler["runtime_path"] == "" {
		handler["runtime_path"] = strconv.Quote(d.shim)
	}
	handler["runtime_type"] = strconv.Quote(containerd.RuncType)
	if d.version.AtLeast(2) {
		handler[containerd.SystemdCgroup] = strconv.FormatBool(d.base.CgroupDriver() == containerd.Systemd)
	}
	return handler
}

// forms returns the ways in which the wanted handlers can be written, the best first.
func (d design) forms(wanted handlers) []handlers {
	runcTyped := handlers{}
	for name, handler := range wanted {
		runcTyped[name] = d.underRuncType(handler)
	}

	// In the best form, each handler keeps its type unless kubelet would notice.
	best := maps.Clone(runcTyped)
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		best[name] = wanted[name]
		// containerd 1.6 passes no options to a runtime of another type.
		losesOptions := !d.version.AtLeast(1, 7) && wanted[name].HasOptions()
		// A pod keeps the type that it started with, but takes the path from the present default handler.
		// Under our type, no pod could start another container once the default had changed again.
		strandsPods := name == d.defaultHandler && !d.isShimOnPath()
		if losesOptions || strandsPods || containerd.SameForKubelet(d.version, d.base, d.base.With(best, d.defaultHandler)) != nil {
			best[name] = runcTyped[name]
		}
	}

	// NVIDIA's handler cannot be commented out in a generated file, so the last form overrides it.
	overriding := handlers{}
	for name, handler := range runcTyped {
		overriding[name] = containerd.Handler{}
		if replaced := d.base.Handlers()[name]; replaced.NamesToolkit() {
			d.inherit(overriding[name], replaced, containerd.SystemdCgroup)
			overriding[name][containerd.BinaryName] = `"runc"`
		}
		maps.Copy(overriding[name], handler)
	}
	return slices.CompactFunc([]handlers{best, runcTyped, overriding}, func(a, b handlers) bool {
		return maps.EqualFunc(a, b, maps.Equal[containerd.Handler, containerd.Handler])
	})
}
