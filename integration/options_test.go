//go:build integration

package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/simgpu"
)

const systemdPath = "test.slice:cri-containerd:c"

func (h *host) optionsFile(content string) string {
	h.Helper()
	path := h.TempDir() + "/options.toml"
	h.write(path, content)
	return path
}

// inEveryForm returns the same options as runc options, and as TOML by body and
// by path.
func (h *host) inEveryForm(options *runcoptions.Options, table string) map[string]proto.Message {
	return map[string]proto.Message{
		"runc": options,
		"body": &runtimeoptions.Options{ConfigBody: []byte(table)},
		"path": &runtimeoptions.Options{ConfigPath: h.optionsFile(table)},
	}
}

func TestOptionsReachRuncInEveryForm(t *testing.T) {
	onPlainHost(t, func(h *host) {
		runc := h.wrapRunc("/opt/other-runc")
		h.NoError(os.Remove(node.Runc))
		shimCgroup := "/sys/fs/cgroup/devices/shims"
		if _, err := os.Stat(filepath.Dir(shimCgroup)); err != nil {
			shimCgroup = "/sys/fs/cgroup/shims"
		}
		h.NoError(os.Mkdir(shimCgroup, 0o755))

		forms := h.inEveryForm(
			&runcoptions.Options{BinaryName: "/opt/other-runc", Root: "/run/other", NoNewKeyring: true, IoUid: 1234, IoGid: 5678, ShimCgroup: "/shims"},
			"BinaryName = '/opt/other-runc'\nRoot = '/run/other'\nNoNewKeyring = true\nIoUid = 1234\nIoGid = 5678\nShimCgroup = '/shims'\n")
		for id, options := range forms {
			events := h.recordEvents()
			var output buffer
			running := h.start(task{id: id, runtimeOptions: options, io: output.asOutput()})
			h.Regexp("^--root /run/other/default .* --no-new-keyring "+id+"$", last(runc.calls("create")))
			h.Equal("1234:5678\n", h.read(runc.dir+"/stdout-owner"))
			h.Equal(fmt.Sprintln(shimOf(running)), h.read(shimCgroup+"/cgroup.procs"))

			// `delete` gets no options, and must find the same runc by itself.
			h.NoError(unix.Kill(shimOf(running), unix.SIGKILL))
			events.through("delete " + id)
			h.Regexp("^--root /run/other/default .* delete --force "+id+"$", last(runc.calls("delete")))
			h.nothingLeft()
		}
	})
}

func last(lines []string) string {
	return strings.Join(lines[max(0, len(lines)-1):], "")
}

// The sandbox has no systemd, so runc is made to fail once it has its command line.
func TestSystemdCgroupAndNoPivotRootReachRunc(t *testing.T) {
	onPlainHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		defer runc.fail("create")()
		create := func(id, cgroup string, options proto.Message) string {
			h.ErrorContains(h.creating(h.ctx, task{id: id, runtimeOptions: options, spec: []oci.SpecOpts{oci.WithCgroup(cgroup)}})(), "OCI runtime create failed")
			return last(runc.calls("create")) + "\n" + last(runc.calls("delete"))
		}

		h.Regexp("--systemd-cgroup create .*\n.*--systemd-cgroup delete", create("inferred", systemdPath, nil))
		h.NotRegexp("--systemd-cgroup|--no-pivot", create("cgroupfs", "/default/c", nil))
		for id, options := range h.inEveryForm(&runcoptions.Options{SystemdCgroup: true, NoPivotRoot: true}, "SystemdCgroup = true\nNoPivotRoot = true") {
			h.Regexp("--systemd-cgroup create .* --no-pivot .*\n.*--systemd-cgroup delete", create(id, "", options))
			h.ErrorContains(h.creating(h.ctx, task{id: id + "-mismatch", runtimeOptions: options})(), `SystemdCgroup is set, but the cgroup path "/default/`+id+`-mismatch" is not slice:prefix:name`)
		}
		h.Contains(create("contradicted", systemdPath, &runtimeoptions.Options{ConfigBody: []byte("SystemdCgroup = false")}), "--systemd-cgroup")
		h.eventuallyLogged("SystemdCgroup is false, but the cgroup path")
	})
}

// This is also where the ctr of containerd 1.x sends a message of its own.
func TestNoPivotRootIsAmongTheOptionsOfAGPUContainer(t *testing.T) {
	onGPUHost(t, func(h *host) {
		runc := h.wrapRunc(node.Runc)
		h.Contains(h.run("--no-pivot", gpus("0"), debianImage, "ctr", "nvidia-smi"), simgpu.GPUs()[0].UUID)
		h.Contains(last(runc.calls("create")), "--no-pivot ctr")
	})
}

func TestBadOptionsAreReportedByName(t *testing.T) {
	onPlainHost(t, func(h *host) {
		for _, c := range []struct{ name, table, complaint string }{
			{"an unknown key is named", "SystemdCgroups = true", `unknown option "SystemdCgroups" in /tmp/`},
			{"a bad value is quoted", "IoUid = 'root'", `bad option "IoUid = 'root'" in /tmp/`},
			{"a missing cgroup is named", "ShimCgroup = '/nonesuch'", "no cgroup /nonesuch exists"},
		} {
			h.runCase(c.name, func() {
				output, err := ctrRun("--runtime-config-path", h.optionsFile(c.table), debianImage, "c", "true")
				h.Error(err)
				h.Contains(output, c.complaint)
				h.nothingLeft()
			})
		}
		h.Contains(h.refused("--runtime-config-path", "/nonesuch.toml", debianImage, "c", "true"), "correct the runtime's ConfigPath")
	})
}

func TestTheShimServesUnderRuncsRuntimeName(t *testing.T) {
	onGPUHost(t, func(h *host) {
		running := h.start(task{
			id: "c", spec: withGPUs("0"),
			runtime: "io.containerd.runc.v2", runtimeOptions: &runcoptions.Options{Root: "/run/other"},
			opts: []containerd.NewTaskOpts{containerd.WithRuntimePath(node.Shim)},
		})
		h.Contains(h.exec(running, "nvidia-smi"), simgpu.GPUs()[0].UUID)
		h.DirExists("/run/other/default/c")
	})
}

func TestAGPUContainerRefusesACheckpointAndRunsOn(t *testing.T) {
	onGPUHost(t, func(h *host) {
		running := h.start(task{id: "c", spec: withGPUs("0")})
		_, err := running.Checkpoint(h.ctx)
		h.ErrorContains(err, "a GPU container cannot be checkpointed or restored")
		h.Contains(h.exec(running, "nvidia-smi"), simgpu.GPUs()[0].UUID)
	})
}
