package pipeline_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/host"
	"nvshim/gpu/internal/host/kubelet"
	"nvshim/gpu/internal/inventory"
	"nvshim/gpu/internal/ocispec"
	"nvshim/gpu/internal/pipeline"
	"nvshim/gpu/internal/policy"
	"nvshim/gpu/internal/render/answer"
	"nvshim/gpu/internal/render/ocijson"
	"nvshim/gpu/internal/request"
)

// The places in which a pod can ask for devices.
const (
	nowhere      = "nowhere"
	inImage      = "the image's variable"
	inPod        = "the pod's variable"
	inMounts     = "mounts"
	inAnnotation = "an annotation"
)

// scenario is a pod that is admitted during one boot, and whose container starts during the
// same boot or a later one.
type scenario struct {
	Policy    policy.Policy
	Namespace string
	SysAdmin  bool

	// Allocated holds UUIDs. Strategy and PassNodes are the device plugin's settings.
	Allocated           []string
	Strategy            answer.Options
	PassNodes, Replicas bool
	// CDI is "ignored" by the engine, or applied from a file that is "current" or "stale".
	CDI string

	// The pod writes List in the place Where. If List names devices, Named holds their UUIDs.
	Where, List string
	Named       []string
}

func pick[T string | *boot](random *rand.Rand, choices ...T) T {
	return choices[random.IntN(len(choices))]
}

func someOf(random *rand.Rand, devices []device.Device, count int) []device.Device {
	random.Shuffle(len(devices), func(i, j int) { devices[i], devices[j] = devices[j], devices[i] })
	return devices[:min(count, len(devices))]
}

// randomScenario also returns the plugin's answer.
func randomScenario(t *testing.T, random *rand.Rand, admitted, now *boot) (scenario, *api.ContainerAllocateResponse) {
	t.Helper()
	oneIn := func(n int) bool { return random.IntN(n) == 0 }
	s := scenario{
		Policy:    policy.Policy{IgnoreUnprivilegedEnv: oneIn(4), AcceptVolumeMounts: oneIn(2), TrustPodEnv: oneIn(8)},
		Namespace: pick(random, "default", "monitoring", "kube-system"), SysAdmin: oneIn(4),
		Strategy: answer.Options{
			InEnv: oneIn(2), AsMounts: oneIn(3), AsCDIDevices: oneIn(5), AsCDIAnnotation: oneIn(5), ByIndex: oneIn(2),
			CDIKind: cdiKind, CDIAnnotationPrefix: cdi.AnnotationPrefix,
		},
		PassNodes: oneIn(2), Replicas: oneIn(3), CDI: pick(random, "ignored", "current", "stale"),
		Where: pick(random, nowhere, inImage, inPod, inPod, inMounts, inAnnotation),
		List:  pick(random, "all", "none", "void", "indices", "UUIDs"),
	}
	s.Strategy.InEnv = s.Strategy.InEnv || (!s.Strategy.AsMounts && !s.byCDI())
	if oneIn(3) {
		s.Policy.TrustedNamespaces, s.Policy.TrustedPods = []string{}, []string{"monitoring/exporter-*"}
	}

	var ids []string
	switch s.List {
	case "all":
		for _, d := range device.All(now.inventory.GPUs) {
			s.Named = append(s.Named, d.UUID())
		}
	case "indices", "UUIDs":
		for _, d := range someOf(random, now.allocatable(), 1+random.IntN(2)) {
			s.Named, ids = append(s.Named, d.UUID()), append(ids, map[string]string{"indices": d.Index(), "UUIDs": d.UUID()}[s.List])
		}
		s.List = strings.Join(ids, ",")
	}

	devices := someOf(random, admitted.allocatable(), random.IntN(3))
	if len(devices) == 0 {
		return s, &api.ContainerAllocateResponse{}
	}
	for _, d := range devices {
		s.Allocated = append(s.Allocated, d.UUID())
	}
	var nodes []host.Node
	if paths, _ := admitted.nodesOf(s.Allocated); s.PassNodes {
		for _, path := range paths {
			nodes = append(nodes, host.Node{Path: path})
		}
	}
	response, err := answer.Render(devices, nodes, s.Strategy)
	require.NoError(t, err)
	return s, response
}

func (s scenario) byCDI() bool {
	return s.Strategy.AsCDIDevices || s.Strategy.AsCDIAnnotation
}

// spec returns the container's spec before the engine adds the plugin's mounts, nodes and CDI devices.
func (s scenario) spec(response *api.ContainerAllocateResponse) *specs.Spec {
	const cri = "io.kubernetes.cri."
	spec := &specs.Spec{
		Process: &specs.Process{Capabilities: &specs.LinuxCapabilities{}},
		Linux:   &specs.Linux{CgroupsPath: "/kubepods/poduid/id", Resources: &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Access: "rwm"}}}},
		Annotations: map[string]string{
			cri + "container-type": "container", cri + "container-name": "main",
			cri + "sandbox-namespace": s.Namespace, cri + "sandbox-name": "exporter-1", cri + "sandbox-uid": "uid",
		},
	}
	if s.SysAdmin {
		spec.Process.Capabilities.Bounding = []string{"CAP_SYS_ADMIN"}
	}
	maps.Copy(spec.Annotations, response.Annotations)
	// A plugin's variable overrides the image's, and the pod's overrides both.
	value, set := response.Envs[request.DevicesVariable]
	if s.Where == inPod || (s.Where == inImage && !set) {
		value, set = s.List, true
	}
	if set {
		spec.Process.Env = []string{request.DevicesVariable + "=" + value}
	}
	for id := range strings.SplitSeq(s.List, ",") {
		switch s.Where {
		case inMounts:
			spec.Mounts = append(spec.Mounts, specs.Mount{Source: "/dev/null", Destination: request.MountFolder + "/" + id, Type: "bind"})
		case inAnnotation:
			spec.Annotations["cdi.k8s.io/own-"+id] = cdiKind + "=" + id
		}
	}
	return spec
}

// entitlement states the promise: the UUIDs that the container gets, and why.
func (s scenario) entitlement(response *api.ContainerAllocateResponse) (uuids []string, reason string) {
	trusted := s.Policy.TrustPodEnv || s.Namespace == "kube-system"
	if s.Policy.TrustedPods != nil {
		trusted = s.Policy.TrustPodEnv || s.Namespace == "monitoring"
	}
	pluginsValue, pluginSets := response.Envs[request.DevicesVariable]
	inVariable := (s.Where == inPod && s.List != pluginsValue) || (s.Where == inImage && !pluginSets)
	envCounts := !s.Policy.IgnoreUnprivilegedEnv || s.SysAdmin
	accepted := trusted && ((s.Where == inMounts && s.Policy.AcceptVolumeMounts) || (envCounts && (inVariable || s.Where == inAnnotation)))
	// The engine acts on nodes and CDI names whatever the pod says.
	firm := s.PassNodes || s.byCDI()

	switch {
	case len(s.Allocated) > 0 && s.byCDI() && s.CDI != "ignored":
		return s.Allocated, "CDI applied"
	case accepted && s.List != "void" && (firm || s.Strategy.AsMounts):
		return slices.Concat(s.Named, s.Allocated), "own request and allocation"
	case accepted && s.List != "void":
		return s.Named, "own request"
	case len(s.Allocated) == 0:
		return nil, "no allocation"
	case s.Named == nil && (accepted || inVariable) && !firm:
		return nil, "declined"
	}
	return s.Allocated, "allocation"
}

// repeatsPlugin reports whether the pod's mounts or annotation name a device exactly as the plugin
// does. Nothing can tell the two apart then, and the name counts as the plugin's.
func (s scenario) repeatsPlugin(response *api.ContainerAllocateResponse) bool {
	return slices.ContainsFunc(strings.Split(s.List, ","), func(id string) bool {
		_, annotated, _ := cdi.ParseAnnotations(response.Annotations)
		mounted := slices.ContainsFunc(response.Mounts, func(m *api.Mount) bool { return m.ContainerPath == request.MountFolder+"/"+id })
		return (s.Where == inMounts && mounted) || (s.Where == inAnnotation && slices.Contains(annotated, cdiKind+"="+id))
	})
}

// start runs the pipeline on a spec, and returns the spec that the OCI runtime would get.
func start(t *testing.T, p pipeline.Pipeline, now *boot, spec *specs.Spec) (*specs.Spec, error) {
	t.Helper()
	config, err := json.Marshal(spec)
	require.NoError(t, err)
	var read ocispec.Spec
	require.NoError(t, json.Unmarshal(config, &read))
	result, err := p.ForSpec(&read, func(request.Request) (*inventory.Inventory, error) { return now.inventory, nil })
	if err != nil {
		return nil, err
	}
	config, err = ocijson.Apply(config, &read, result.Edits)
	require.NoError(t, err)
	var final specs.Spec
	require.NoError(t, json.Unmarshal(config, &final))
	return &final, nil
}

// The test fails with a seed, which reproduces that node and all its pods.
func TestAPodCanOpenExactlyWhatItIsEntitledTo(t *testing.T) {
	const nodes, podsPerNode = 20, 250
	seen := map[string]int{}
	for seed := range uint64(nodes) {
		random := rand.New(rand.NewPCG(seed, 0))
		hardware := randomHardware(random)
		admitted := newBoot(t, random, hardware)
		renumbered, withoutOne := newBoot(t, random, hardware), newBoot(t, random, hardware[1:])
		kubeletDir := t.TempDir()

		for range podsPerNode {
			now := pick(random, admitted, renumbered, renumbered, withoutOne)
			s, response := randomScenario(t, random, admitted, now)
			ids := slices.Clone(s.Allocated)
			for i := range ids {
				if s.Replicas {
					ids[i] += fmt.Sprint("::", random.IntN(4))
				}
			}
			writeCheckpoint(t, kubeletDir, ids, response)
			spec := s.spec(response)
			cdiFile := map[string]map[string]cdi.ContainerEdits{"current": now.cdiFile, "stale": admitted.cdiFile}[s.CDI]
			if s.repeatsPlugin(response) || !now.addAnswer(t, spec, response, cdiFile) {
				continue
			}

			final, err := start(t, pipeline.Pipeline{Root: now.root, Kubelet: kubelet.Dir(kubeletDir), Request: s.Policy}, now, spec)
			uuids, reason := s.entitlement(response)
			described := fmt.Sprintf("seed %d, %s: %+v", seed, reason, s)
			expected, present := now.nodesOf(uuids)
			if !present {
				require.ErrorContains(t, err, "no longer a usable device", described)
				seen["device gone"]++
				continue
			}
			require.NoError(t, err, described)
			require.Equal(t, expected, now.openNodes(final), described)
			if reason == "no allocation" {
				require.Equal(t, spec, final, described)
			}
			if len(expected) > 0 && s.List != "void" {
				require.True(t, canOpen(final, gpuMajor, 255) && canOpen(final, uvmMajor, 0), described)
			}
			if before := now.openNodes(spec); slices.ContainsFunc(before, func(node string) bool { return !slices.Contains(expected, node) }) {
				seen["another GPU's node removed"]++
			}
			seen[reason]++
		}
	}
	t.Log(seen)
	require.Len(t, seen, 8, "the scenarios no longer cover every outcome")
}
