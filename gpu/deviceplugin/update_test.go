package deviceplugin

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"nvshim/gpu/cdi"
	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/monitor"
	"nvshim/internal/fileid"
	"nvshim/internal/pluginstatus"
)

func (c connection) allocate(ids ...string) (*api.ContainerAllocateResponse, error) {
	response, err := c.Allocate(c.t.Context(), &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: ids}}})
	if err != nil {
		return nil, err
	}
	return response.GetContainerResponses()[0], nil
}

func (p runningPlugin) awaitStatus(holds func(pluginstatus.Status) bool) pluginstatus.Status {
	p.t.Helper()
	var status pluginstatus.Status
	require.Eventually(p.t, func() bool {
		var err error
		status, err = pluginstatus.Read(p.config.StatusFile)
		return err == nil && holds(status)
	}, patience, 5*time.Millisecond)
	return status
}

func TestAnUpdateNeedsNoNewRegistration(t *testing.T) {
	p := startPlugin(t, shared(0))
	kubelet := p.startKubelet()
	p.states <- stateOf(gpus(2))
	c := kubelet.accept()
	c.awaitHealth("HH")

	config := shared(2)
	config.IDsByIndex, config.LabelsFile = true, t.TempDir()+"/moved"
	p.updates <- Update{Config: config}
	c.awaitHealth("HHHH")
	p.updates <- Update{Err: errors.New("a typo")}
	status := p.awaitStatus(func(s pluginstatus.Status) bool { return s.ConfigError == "a typo" })
	require.Empty(t, status.NotReady)
	answer, err := c.allocate("GPU-b::1")
	require.NoError(t, err)
	require.Equal(t, "1", answer.GetEnvs()["NVIDIA_VISIBLE_DEVICES"])
	require.FileExists(t, config.LabelsFile)
	require.NoFileExists(t, p.config.LabelsFile)

	p.updates <- Update{Config: Config{IMEXChannels: []uint32{0}, IMEXRequired: true}}
	c.awaitHealth("UU")
	p.awaitStatus(func(s pluginstatus.Status) bool { return s.ConfigError == "" })
	require.Empty(t, kubelet.registrations)
}

func TestAPodRefusesAnUpdateThatItCouldNotStartWith(t *testing.T) {
	p := newPlugin(shared(2))
	p.allocator.cdiKind = cdi.Kind
	require.False(t, p.takeUpdate(Update{Config: Config{ListStrategies: []string{ListAsCDIDevices}, GDS: true}}))
	require.Contains(t, p.status.current.ConfigError, "has no GDS")
	require.Equal(t, shared(2), p.allocator.config)
}

func TestTheStatusFileFollowsThePlugin(t *testing.T) {
	config := shared(0)
	config.HealthFile = t.TempDir() + "/health.json"
	require.NoError(t, os.WriteFile(config.HealthFile, []byte(`{"format": 1, "faults": {"GPU-b": {"reason": "Xid 79"}}}`), 0o600))
	p := startPlugin(t, config)
	status := p.awaitStatus(func(s pluginstatus.Status) bool { return s.Starting })
	require.Nil(t, status.Labels)

	p.states <- monitor.State{Err: errors.New("no driver")}
	status = p.awaitStatus(func(s pluginstatus.Status) bool { return !s.Starting })
	require.NotEmpty(t, status.NotReady)
	require.Equal(t, map[string]string{"GPU-b": "Xid 79"}, status.Unhealthy, "a stored fault is not over because no probe works")

	p.startKubelet()
	state := stateOf(gpus(2))
	state.Faults = map[string]string{"GPU-a": "Xid 48"}
	state.Inventory.GPUs = append(gpus(2), device.GPU{Index: 2, BusID: "0000:99:00.0", Fault: "GPU is lost"})
	p.states <- state
	status = p.awaitStatus(func(s pluginstatus.Status) bool { return s.NotReady == "" })
	require.Equal(t, map[string]string{"GPU-a": "Xid 48", "0000:99:00.0": "GPU is lost"}, status.Unhealthy)
	text, err := os.ReadFile(p.config.LabelsFile)
	require.NoError(t, err)
	inFile := map[string]string{}
	for line := range strings.FieldsSeq(string(text)) {
		key, value, _ := strings.Cut(line, "=")
		inFile[key] = value
	}
	delete(inFile, "nvidia.com/gfd.timestamp")
	require.Equal(t, inFile, status.Labels)

	// The loop has dealt with one state by the time that it takes the next.
	written := fileid.Of(p.config.StatusFile)
	p.states <- state
	p.states <- state
	require.Equal(t, written, fileid.Of(p.config.StatusFile), "an unchanged status is not written")

	require.NoError(t, os.Remove(p.config.StatusFile))
	p.updates <- Update{Config: shared(2)}
	p.awaitStatus(func(s pluginstatus.Status) bool { return s.Labels["nvidia.com/gpu.replicas"] == "2" })
	require.NoFileExists(t, p.config.LabelsFile)
	require.NoError(t, os.Remove(p.config.StatusFile))
	p.awaitStatus(func(s pluginstatus.Status) bool { return !s.Stopped })
	p.stop()
	p.awaitStatus(func(s pluginstatus.Status) bool { return s.Stopped })
}
