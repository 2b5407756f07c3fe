package memlimit

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/hook/hookargs"
	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/request"
)

const none = request.Unlimited

var x, y = hookargs.Share{ID: "x", Bytes: 40}, hookargs.Share{ID: "y", Bytes: 20}

func terms(hard uint64, shares ...hookargs.Share) Terms {
	return Terms{MemoryLimits: request.MemoryLimits{Hard: hard}, Shares: shares}
}

func TestAPodsLimitsNeverAddUpToMoreThanItsShares(t *testing.T) {
	for _, c := range []struct {
		name       string
		controller kernel.Controller
		own        Terms
		others     []Terms
		// container is 0 if the container's cgroup gets no limit.
		container, pod uint64
		refused, loose bool
	}{
		{name: "dmem counts a common share once", controller: kernel.DMem, own: terms(none, x), others: []Terms{terms(none, x)}, container: 40, pod: 40},
		{name: "dmem nests a lower limit", controller: kernel.DMem, own: terms(30, x), others: []Terms{terms(30, x)}, container: 30, pod: 40},
		{name: "dmem bounds shares that one container each has", controller: kernel.DMem, own: terms(50, x), others: []Terms{terms(none, y)}, container: 40, pod: 60},
		{name: "dmem cannot bound a common share beside another", controller: kernel.DMem, own: terms(none, x), others: []Terms{terms(none, x, y)}, container: 40, pod: 60, loose: true},
		{name: "misc ignores a limit that is not lower", controller: kernel.Misc, own: terms(40, x), pod: 40},
		{name: "misc bounds two shares that all containers have", controller: kernel.Misc, own: terms(none, x, y), others: []Terms{terms(none, y, x)}, pod: 60},
		{name: "misc bounds only the sum of different shares", controller: kernel.Misc, own: terms(none, x), others: []Terms{terms(none, y)}, pod: 60, loose: true},
		{name: "misc takes lower limits off the pod's", controller: kernel.Misc, own: terms(10, x), others: []Terms{terms(25, x), terms(none, x)}, container: 10, pod: 5},
		{name: "misc lets limits divide the whole share", controller: kernel.Misc, own: terms(15, x), others: []Terms{terms(25, x)}, container: 15, pod: 0},
		{name: "misc refuses limits that exceed the share", controller: kernel.Misc, own: terms(16, x), others: []Terms{terms(25, x)}, refused: true},
		{name: "misc refuses to leave a container nothing", controller: kernel.Misc, own: terms(none, x), others: []Terms{terms(25, x), terms(15, x)}, refused: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			planned, err := planInPod(c.controller, c.own, c.others)
			if c.refused {
				require.ErrorContains(t, err, "leaves too little")
				return
			}
			require.NoError(t, err)
			expected := plan{pod: &request.MemoryLimits{Hard: c.pod}}
			if c.container > 0 {
				expected.container = &request.MemoryLimits{Hard: c.container}
			}
			require.Equal(t, expected, planned)
			require.Equal(t, c.loose, looseInPod(c.controller, "GPU-a", append(c.others, c.own)) != "")
		})
	}
}

func TestALaterHookCannotRaiseALimit(t *testing.T) {
	require.Equal(t, terms(10, x, y), terms(none, x).with(terms(10, y, x)))
	require.Equal(t, terms(10, x), terms(10).with(terms(30, x)))
}

func TestAContainersPodIsFoundUnderEachCgroupDriver(t *testing.T) {
	const (
		plain = "/kubepods/burstable/pod0f-1e"
		slice = "/kubepods.slice/kubepods-pod0f_1e.slice"
		kind  = "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/kubelet-kubepods-besteffort-pod0f_1e.slice"
	)
	for _, expected := range []place{
		{plain + "/c", plain + "/c", plain},
		{slice + "/cri-containerd-c.scope", slice + "/cri-containerd-c.scope", slice},
		{slice + "/crio-c.scope/container", slice + "/crio-c.scope", slice},
		{slice + "/crio-c.scope/renamed", slice + "/crio-c.scope", slice},
		{kind + "/c.scope", kind + "/c.scope", kind},
		{"/machine.slice/libpod-c.scope/container", "/machine.slice/libpod-c.scope", ""},
		{"/session-1.scope/c", "/session-1.scope/c", ""},
		{"/pod1/c", "/pod1/c", ""},
		{"/kubepods/burstable/c", "/kubepods/burstable/c", ""},
		{plain + "/docker-in-a-pod/c", plain + "/docker-in-a-pod/c", ""},
	} {
		require.Equal(t, expected, placeOf(expected.process))
	}
}
