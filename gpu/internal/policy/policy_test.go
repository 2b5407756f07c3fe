package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/request"
)

const (
	devices = request.DevicesVariable + "="
	uuid    = "GPU-aaaaaaaa-0000-0000-0000-000000000000"
)

// A trait changes a container, which starts as an empty spec outside Kubernetes.
type trait func(*Container)

func env(entries ...string) trait {
	return func(c *Container) { c.Spec.Process.Env = append(c.Spec.Process.Env, entries...) }
}

func says(list string) trait { return env(devices + list) }

func pod(namespace string) trait {
	return func(c *Container) { c.Pod = &ocispec.Pod{Namespace: namespace, Name: "exporter-x7", UID: "uid"} }
}

func mounts(names ...string) trait {
	return func(c *Container) {
		for _, name := range names {
			c.Spec.Mounts = append(c.Spec.Mounts, specs.Mount{Source: "/dev/null", Destination: request.MountFolder + "/" + name})
		}
	}
}

// allocated gives the container the GPU uuid, by a plugin that sets the given variables.
func allocated(variables ...string) trait {
	return func(c *Container) {
		c.Allocation = request.NewAllocation([]request.Answer{{Resource: "nvidia.com/gpu", DeviceIDs: []string{uuid}, Env: variables}})
		env(variables...)(c)
	}
}

func allocatedByCDI(c *Container) {
	c.Allocation = request.NewAllocation([]request.Answer{{DeviceIDs: []string{uuid}, CDIDevices: []string{"nvidia.com/gpu=0"}}})
}

func allocatedByIndexAlone(c *Container) {
	c.Allocation = request.NewAllocation([]request.Answer{{DeviceIDs: []string{"share-1"}, Env: []string{devices + "3"}}})
	says("3")(c)
}

func allocatedTheDriverAlone(c *Container) {
	c.Allocation = request.NewAllocation([]request.Answer{{DeviceIDs: []string{"share-1"}, Env: []string{devices + "none"}}})
	says("none")(c)
}

func nodeWithoutRule(c *Container) {
	c.Spec.Linux.Devices = append(c.Spec.Linux.Devices, specs.LinuxDevice{Path: "/dev/any", Type: "c", Major: 195, Minor: 2})
}

func node(c *Container) {
	nodeWithoutRule(c)
	rule := specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(195)), Minor: new(int64(2)), Access: "rw"}
	c.Spec.Linux.Resources.Devices = append(c.Spec.Linux.Resources.Devices, rule)
}

func privileged(c *Container) {
	c.Spec.Linux.Resources.Devices = append(c.Spec.Linux.Resources.Devices, specs.LinuxDeviceCgroup{Allow: true, Access: "rwm"})
}

func sysAdmin(c *Container) { c.Spec.Process.Capabilities.Bounding = []string{"CAP_SYS_ADMIN"} }
func userNS(c *Container) {
	c.Spec.Linux.Namespaces = []specs.LinuxNamespace{{Type: specs.UserNamespace}}
}
func cdiApplied(c *Container) {
	c.Spec.Hooks.CreateContainer = []specs.Hook{{Path: "/usr/bin/nvidia-cdi-hook"}}
}
func annotated(c *Container) {
	c.Spec.Annotations = map[string]string{"cdi.k8s.io/a": "nvidia.com/gpu=4"}
}
func unreadable(c *Container) { c.AllocationErr = errors.New("the checkpoint is unreadable") }
func anonymous(c *Container)  { c.Pod = &ocispec.Pod{} }

// claim adds a GPU as a DRA claim's CDI file does.
func claim(minor int64) trait {
	return func(c *Container) {
		path := fmt.Sprint("/dev/nvidia", minor)
		c.Spec.Linux.Devices = append(c.Spec.Linux.Devices, specs.LinuxDevice{Path: path, Type: "c", Major: 195, Minor: minor})
		rule := specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(195)), Minor: &minor, Access: "rw"}
		c.Spec.Linux.Resources.Devices = append(c.Spec.Linux.Resources.Devices, rule)
		plan := hookargs.Plan{FromBundle: true, DriverVersion: "1", ClaimedNodes: []string{path}}
		c.Spec.Hooks.CreateRuntime = append(c.Spec.Hooks.CreateRuntime, plan.Hook("/shim"))
	}
}

func gpusFlag(c *Container) {
	c.Spec.Hooks.CreateRuntime = []specs.Hook{{Args: strings.Fields("nvidia-container-cli configure --device=5")}}
}

func decide(p Policy, traits ...trait) (Decision, error) {
	c := Container{Spec: &ocispec.Spec{}}
	for _, apply := range traits {
		apply(&c)
	}
	return p.Decide(c)
}

// summarize returns a request in the words that the table below uses.
func summarize(r *request.Request) string {
	switch {
	case r == nil:
		return "nothing"
	case r.NodesOnly && len(r.Allocated) == 0:
		return "the nodes of " + r.List()
	case r.NodesOnly:
		return "the allocation's nodes"
	case len(r.Allocated) > 0 && slices.Equal(r.IDs, r.Allocated):
		return "the allocation"
	case len(r.Allocated) > 0:
		return r.List() + " and the allocation"
	case len(r.Minors) > 0 && len(r.IDs) == 0:
		return fmt.Sprint("the minors ", r.Minors)
	}
	return r.List()
}

func TestWhoGetsWhat(t *testing.T) {
	type traits = []trait
	ordinary, trusted := pod("default"), pod("kube-system")
	strictEnv, byMounts := Policy{IgnoreUnprivilegedEnv: true}, Policy{AcceptVolumeMounts: true}
	for _, c := range []struct {
		name   string
		policy Policy
		traits traits
		// denial is a part of the one denial that is expected, and failure a part of the error.
		gets, denial, failure string
	}{
		// Outside Kubernetes.
		{name: "a container gets what it asks for", traits: traits{says("0,1")}, gets: "0,1"},
		{name: "a container's own nodes are no request", traits: traits{node}, gets: "nothing"},
		{name: "CDI has served the container", traits: traits{says("all"), cdiApplied}, gets: "nothing"},
		{name: "--gpus comes first", policy: strictEnv, traits: traits{says("all"), annotated, gpusFlag}, gets: "5"},
		{name: "annotations come before mounts", policy: byMounts, traits: traits{mounts("1"), annotated}, gets: "4"},
		{name: "mounts come before the variable", policy: byMounts, traits: traits{says("all"), mounts("1")}, gets: "1"},
		{name: "a mount can decline", policy: byMounts, traits: traits{says("all"), mounts("void")}, gets: "nothing"},
		{name: "mounts count only if accepted", traits: traits{says("0"), mounts("1")}, gets: "0", denial: "accept_volume_mounts"},
		{name: "the variable can be refused", policy: strictEnv, traits: traits{says("0")}, gets: "nothing", denial: "accept_env_when_unprivileged"},
		{name: "annotations are refused with it", policy: strictEnv, traits: traits{annotated}, gets: "nothing", denial: "accept_env_when_unprivileged"},
		{name: "CAP_SYS_ADMIN makes the variable count again", policy: strictEnv, traits: traits{says("0"), sysAdmin}, gets: "0"},
		{name: "watching MIG needs CAP_SYS_ADMIN", traits: traits{says("0"), env(request.MIGMonitorVariable + "=all")}, failure: "CAP_SYS_ADMIN"},
		{name: "so does the management device", traits: traits{says(request.ManagementDevice)}, failure: "CAP_SYS_ADMIN"},

		// An ordinary pod without an allocation.
		{name: "all gives nothing", traits: traits{ordinary, says("all")}, gets: "nothing", denial: "no allocation"},
		{name: "none does not give the driver", traits: traits{ordinary, says("none")}, gets: "nothing", denial: "no allocation"},
		{name: "a legacy image gives nothing", traits: traits{ordinary, env("CUDA_VERSION=9.0")}, gets: "nothing", denial: "no allocation"},
		{name: "CAP_SYS_ADMIN is no trust", traits: traits{ordinary, says("all"), sysAdmin}, gets: "nothing", denial: "no allocation"},
		{name: "a pod's own mounts give nothing", policy: byMounts, traits: traits{ordinary, mounts("all")}, gets: "nothing", denial: "no allocation"},
		{name: "a pod's own annotations give nothing", traits: traits{ordinary, annotated}, gets: "nothing", denial: "no allocation"},
		{name: "a pod's own hook gives nothing", traits: traits{ordinary, gpusFlag}, gets: "nothing", denial: "no allocation"},
		{name: "a node without a rule is no allocation", traits: traits{ordinary, says("all"), nodeWithoutRule}, gets: "nothing", denial: "no allocation"},
		{name: "nodes that the engine added get the driver", traits: traits{ordinary, says("all"), node}, gets: "the minors [2]", denial: "its allocation"},

		// An ordinary pod with an allocation.
		{name: "a pod gets its allocation", traits: traits{ordinary, allocated(devices + "3")}, gets: "the allocation"},
		{name: "it cannot widen that", traits: traits{ordinary, allocated(devices + "3"), says("all")}, gets: "the allocation", denial: "its allocation"},
		{name: "it can decline the GPU", traits: traits{ordinary, allocated(devices + "3"), says("none")}, gets: "none"},
		{name: "it can decline the driver too", traits: traits{ordinary, allocated(devices + "3"), says("void")}, gets: "nothing"},
		{name: "none does not keep its nodes from being checked", traits: traits{ordinary, allocated(), node, says("none")}, gets: "the allocation"},
		{name: "nor does void", traits: traits{ordinary, allocated(), node, says("void")}, gets: "the allocation's nodes"},
		{name: "nor does CDI", traits: traits{ordinary, allocatedByCDI, node, cdiApplied}, gets: "the allocation's nodes"},
		{name: "we stand in for an engine that ignores CDI", traits: traits{ordinary, allocatedByCDI, says("void")}, gets: "the allocation"},
		{name: "without UUIDs, the plugin's index counts", traits: traits{ordinary, allocatedByIndexAlone}, gets: "3"},
		{name: "without UUIDs, nodes count before that index", traits: traits{ordinary, allocatedByIndexAlone, node}, gets: "the minors [2]"},
		{name: "a plugin can pass nodes and say none", traits: traits{ordinary, allocatedTheDriverAlone, node}, gets: "the minors [2]"},

		// DRA claims.
		{name: "claims need nothing", traits: traits{trusted, claim(6), claim(7), says("all")}, gets: "nothing"},
		{name: "they do not need the checkpoint", traits: traits{ordinary, claim(6), unreadable}, gets: "nothing", denial: "unreadable"},
		{name: "a node beside them does", traits: traits{ordinary, claim(6), node, unreadable}, failure: "unreadable"},
		{name: "an allocation joins them", traits: traits{ordinary, allocated(devices + "3"), claim(6), says("void")}, gets: "the allocation's nodes"},
		{name: "so does one without UUIDs", traits: traits{ordinary, allocatedByIndexAlone, claim(6), says("all")}, gets: "the nodes of 3"},
		{name: "a plugin's extras do not", traits: traits{ordinary, allocated("NVIDIA_GDS=enabled"), claim(6)}, gets: "the allocation's nodes", denial: "NVIDIA_GDS"},

		// Trust.
		{name: "a default namespace is trusted", traits: traits{pod("gpu-operator"), says("all")}, gets: "all"},
		{name: "an empty list trusts none", policy: Policy{TrustedNamespaces: []string{}}, traits: traits{trusted, says("all")}, gets: "nothing", denial: "no allocation"},
		{name: "one pod can be trusted", policy: Policy{TrustedPods: []string{"default/exporter-*"}}, traits: traits{ordinary, says("all")}, gets: "all"},
		{name: "its neighbours are not", policy: Policy{TrustedPods: []string{"default/agent-*"}}, traits: traits{ordinary, says("all")}, gets: "nothing", denial: "trusted_pods"},
		{name: "a pattern trusts no unknown pod", policy: Policy{TrustedPods: []string{"*/*"}}, traits: traits{anonymous, says("all")}, gets: "nothing", denial: "no allocation"},
		{name: "every pod can be trusted", policy: Policy{TrustPodEnv: true}, traits: traits{ordinary, says("all")}, gets: "all"},
		{name: "a privileged pod is trusted", traits: traits{ordinary, privileged, says("all")}, gets: "all"},
		{name: "unless it has a user namespace", traits: traits{ordinary, privileged, userNS, says("all")}, gets: "nothing", denial: "no allocation"},
		{name: "a trusted pod may watch MIG", traits: traits{trusted, says(request.ManagementDevice)}, gets: "all"},
		{name: "it may not change MIG", traits: traits{trusted, says("0"), env(request.MIGConfigVariable + "=all")}, failure: "CAP_SYS_ADMIN"},
		{name: "a plugin's index is not a trusted pod's request", traits: traits{trusted, allocated(devices + "3")}, gets: "the allocation"},
		{name: "a trusted pod can override the plugin's variable", traits: traits{trusted, allocated(devices + "3"), says("1")}, gets: "1"},
		{name: "its nodes are still checked", traits: traits{trusted, allocated(devices + "3"), node, says("1")}, gets: "1 and the allocation"},
		{name: "they are checked with --gpus too", traits: traits{trusted, allocated(), node, gpusFlag}, gets: "5 and the allocation"},
		{
			name: "a refused variable leaves it its allocation", policy: strictEnv, traits: traits{trusted, allocated(devices + "3"), says("all")},
			gets: "the allocation", denial: "accept_env_when_unprivileged",
		},
		{
			name: "refused mounts leave it its allocation", traits: traits{trusted, allocated(devices + request.MountFolder), mounts("1")},
			gets: "the allocation", denial: "accept_volume_mounts",
		},

		// What cannot be checked.
		{name: "a request needs the checkpoint", traits: traits{ordinary, unreadable, says(uuid)}, failure: "unreadable"},
		{name: "nodes need it, whatever the trust", traits: traits{trusted, unreadable, node}, failure: "unreadable"},
		{name: "a trusted pod's index needs it", traits: traits{trusted, unreadable, says("0")}, failure: "unreadable"},
		{name: "so does a plugin's pointer to its mounts", traits: traits{trusted, unreadable, says(request.MountFolder)}, failure: "unreadable"},
		{name: "the plugin's own pod does not", traits: traits{trusted, unreadable, says(request.ManagementDevice)}, gets: "all", denial: "unreadable"},
		{name: "a pod that mentions no GPU does not", traits: traits{ordinary, unreadable}, gets: "nothing", denial: "unreadable"},
		{name: "nodes need a known pod", traits: traits{anonymous, node}, failure: "which pod this is"},
	} {
		t.Run(c.name, func(t *testing.T) {
			decision, err := decide(c.policy, c.traits...)
			if c.failure != "" {
				require.ErrorContains(t, err, c.failure)
				require.Zero(t, decision)
				return
			}
			require.NoError(t, err)
			require.Equal(t, c.gets, summarize(decision.Request))
			if c.denial == "" {
				require.Empty(t, decision.Denials)
				return
			}
			require.Len(t, decision.Denials, 1)
			require.Contains(t, decision.Denials[0], c.denial)
		})
	}
}

func TestWhoGetsExtras(t *testing.T) {
	own := env("NVIDIA_MOFED=enabled", request.IMEXVariable+"=1")
	fromPlugin := allocated(devices+uuid, "NVIDIA_GDS=enabled")
	for _, c := range []struct {
		name   string
		policy Policy
		traits []trait
		gets   request.Extras
		denied bool
	}{
		{name: "an ordinary pod gets only the plugin's", traits: []trait{pod("default"), fromPlugin, own}, gets: request.Extras{GDS: true}, denied: true},
		{
			name: "a trusted pod gets its own too", traits: []trait{pod("kube-system"), fromPlugin, own},
			gets: request.Extras{GDS: true, MOFED: true, IMEXChannels: []uint32{1}},
		},
		{
			name: "it keeps the plugin's channel beside its own request", gets: request.Extras{IMEXChannels: []uint32{3}},
			traits: []trait{pod("kube-system"), allocated(devices+uuid, request.IMEXVariable+"=3"), says("1")},
		},
		{
			name: "it gets only the plugin's if its variables are refused", policy: Policy{IgnoreUnprivilegedEnv: true},
			traits: []trait{pod("kube-system"), fromPlugin, own}, gets: request.Extras{GDS: true}, denied: true,
		},
		{
			name: "mounted channels replace the variable's", policy: Policy{AcceptVolumeMounts: true}, traits: []trait{mounts("0", "imex/7"), own},
			gets: request.Extras{MOFED: true, IMEXChannels: []uint32{7}},
		},
		{
			name: "a refused variable names no channel", policy: Policy{AcceptVolumeMounts: true, IgnoreUnprivilegedEnv: true},
			traits: []trait{mounts("0"), env(request.IMEXVariable + "=1")}, denied: true,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			decision, err := decide(c.policy, c.traits...)
			require.NoError(t, err)
			require.Equal(t, c.gets, decision.Request.Extras)
			require.Equal(t, c.denied, len(decision.Denials) > 0, decision.Denials)
		})
	}
}

func TestTheNodesOfEveryClaimAreKept(t *testing.T) {
	for _, allocation := range []trait{allocated(), allocatedByCDI} {
		decision, err := decide(Policy{}, pod("default"), allocation, node, claim(6), claim(7))
		require.NoError(t, err)
		require.Equal(t, []string{"/dev/nvidia6", "/dev/nvidia7"}, decision.Request.OtherNodes)
	}
}
