package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/gpu"
	"nvshim/gpu/internal/device"
	"nvshim/gpu/internal/inventory"
)

const (
	// patience bounds a wait for something that is bound to happen.
	patience = 30 * time.Second
	poll     = 5 * time.Millisecond
)

// TestMain stands in for nvshim when a monitor starts the running program as its watcher. The
// watcher keeps reporting a load for each of its GPUs, and exits at once for the GPU "GPU-crash".
func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != inventory.WatchVerb {
		m.Run()
		return
	}
	for encoder := json.NewEncoder(os.NewFile(3, "observations")); ; time.Sleep(poll) {
		for _, argument := range os.Args[3:] {
			uuid, _, _ := strings.Cut(argument, "=")
			err := encoder.Encode(inventory.Observation{UUID: uuid, Load: &inventory.Load{}})
			if err != nil || uuid == "GPU-crash" {
				return
			}
		}
	}
}

func open(t *testing.T, xids XidPolicy) *Monitor {
	t.Helper()
	m, err := Open(Config{HealthFile: t.TempDir() + "/health.json", ProbeInterval: time.Hour, Xids: xids})
	require.NoError(t, err)
	t.Cleanup(m.Close)
	return m
}

// start runs the monitor's loop on the probes that the test sends.
func start(t *testing.T, m *Monitor) (probes chan probeResult, probeDue chan struct{}) {
	probes, probeDue = make(chan probeResult), make(chan struct{}, 1)
	go m.loop(t.Context(), probes, probeDue)
	t.Cleanup(func() {
		close(probes)
		for range m.States() {
			t.Log("a state was not received")
		}
	})
	return probes, probeDue
}

func receive[T any](t *testing.T, channel <-chan T) T {
	t.Helper()
	select {
	case value := <-channel:
		return value
	case <-time.After(patience):
		panic(t.Name() + " waited in vain")
	}
}

func whyUnhealthy(s State) string {
	return s.WhyUnhealthy(device.Device{GPU: &s.GPUs[0]})
}

func TestWhatAFailingProbeCosts(t *testing.T) {
	good := probeResult{inventory: probed(nil)}
	crashed := probeResult{err: errors.New("crashed")}
	unreadable := probeResult{err: errors.New("unknown key"), unreadable: true}
	wrongRoot := probeResult{err: errors.New("no driver there"), settings: gpu.Settings{DriverRoot: "/typo"}}
	for _, c := range []struct {
		claim string
		// More than failureGrace passes between two probes.
		probes []probeResult
		reason string
		stored int
	}{
		{"one failure costs nothing", []probeResult{crashed}, "", 0},
		{"failures with a success between them cost nothing", []probeResult{crashed, good, crashed}, "", 0},
		{"repeated failures are stored as faults", []probeResult{crashed, crashed}, "crashed", 1},
		{"those faults outlast a success", []probeResult{crashed, crashed, good}, "crashed", 1},
		{"settings that are unreadable for a moment cost nothing", []probeResult{unreadable}, "", 0},
		{"unreadable settings stop new work", []probeResult{unreadable, unreadable}, "unknown key", 0},
		{"settings that never worked stop new work", []probeResult{wrongRoot, wrongRoot}, "no driver there", 0},
		{"corrected settings return the GPUs at once", []probeResult{unreadable, unreadable, wrongRoot, good}, "", 0},
		{"bad settings do not use up the hardware's grace", []probeResult{unreadable, unreadable, crashed}, "crashed", 0},
	} {
		t.Run(c.claim, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := open(t, XidPolicy{})
				m.takeProbe(good)
				for _, result := range c.probes {
					time.Sleep(failureGrace + time.Second)
					m.takeProbe(result)
					m.publish()
				}
				require.Equal(t, c.reason, whyUnhealthy(<-m.States()))
				outages, err := Outages(m.config.HealthFile)
				require.NoError(t, err)
				require.Len(t, outages, c.stored)
			})
		})
	}
}

func TestUnreadableSettingsAreReportedAndNothingIsProbed(t *testing.T) {
	typo := errors.New("unknown key")
	m := open(t, XidPolicy{})
	m.config.LoadSettings = func() (gpu.Settings, error) { return gpu.Settings{}, typo }
	ctx, cancel := context.WithCancel(t.Context())
	go m.Run(ctx)
	require.Equal(t, State{Err: typo}, receive(t, m.States()))
	cancel()
	for state := range m.States() {
		require.Equal(t, State{Err: typo}, state)
	}
}

func TestWhichObservationsTakeAGPUOut(t *testing.T) {
	for _, c := range []struct {
		claim       string
		xids        XidPolicy
		observation inventory.Observation
		out         bool
	}{
		{"an Xid does", XidPolicy{Ignored: []uint64{13}}, inventory.Observation{UUID: "GPU-a", Xid: 48}, true},
		{"an ignored Xid does not", XidPolicy{Ignored: []uint64{13}}, inventory.Observation{UUID: "GPU-a", Xid: 13}, false},
		{"no Xid does if all are ignored", XidPolicy{IgnoreAll: true}, inventory.Observation{UUID: "GPU-a", Xid: 48}, false},
		{"a critical Xid always does", XidPolicy{IgnoreAll: true, Critical: []uint64{48}}, inventory.Observation{UUID: "GPU-a", Xid: 48}, true},
		{"trouble always does", XidPolicy{IgnoreAll: true}, inventory.Observation{UUID: "GPU-a", Trouble: "lost"}, true},
		{"a lack of Xid reports does not", XidPolicy{}, inventory.Observation{UUID: "GPU-a", NoXids: true}, false},
		{"an unknown GPU's Xid does not", XidPolicy{}, inventory.Observation{UUID: "GPU-z", Xid: 48}, false},
	} {
		t.Run(c.claim, func(t *testing.T) {
			m := open(t, c.xids)
			m.takeProbe(probeResult{inventory: probed(nil)})
			require.Equal(t, c.out, m.takeObservation(c.observation))
			m.publish()
			require.Equal(t, c.out, whyUnhealthy(<-m.States()) != "")
		})
	}
}

func TestAFaultIsStoredBeforeItIsAnnounced(t *testing.T) {
	m := open(t, XidPolicy{})
	m.takeProbe(probeResult{inventory: probed(nil)})
	m.takeObservation(inventory.Observation{UUID: "GPU-a", Xid: 48})
	m.publish()
	require.FileExists(t, m.config.HealthFile)
}

func TestAnOperatorsReleaseIsDecidedByTheNextProbe(t *testing.T) {
	for _, c := range []struct {
		claim    string
		failures []probeResult
		expected error
	}{
		{"a passed probe returns the GPU", nil, nil},
		{"a failed probe keeps it out", []probeResult{{err: errors.New("crashed")}}, ErrStillFaulty},
		{"unreadable settings are no failed probe", []probeResult{{err: errors.New("unknown key"), unreadable: true}}, nil},
	} {
		t.Run(c.claim, func(t *testing.T) {
			t.Parallel()
			m := open(t, XidPolicy{})
			probes, probeDue := start(t, m)
			probes <- probeResult{inventory: probed(nil)}
			require.Empty(t, whyUnhealthy(receive(t, m.States())))
			m.observations <- inventory.Observation{UUID: "GPU-a", Xid: 95}
			require.Equal(t, "Xid 95", whyUnhealthy(receive(t, m.States())))

			outages, err := Outages(m.config.HealthFile)
			require.NoError(t, err)
			released := make(chan error, 1)
			go func() {
				_, err := Release(t.Context(), m.config.HealthFile, outages[0])
				released <- err
			}()
			receive(t, probeDue)
			for _, failure := range c.failures {
				probes <- failure
			}
			probes <- probeResult{inventory: probed(nil)}
			require.Equal(t, c.expected, receive(t, released))
		})
	}
}

func TestOnlyHealthyGPUsAreWatched(t *testing.T) {
	m := open(t, XidPolicy{})
	probes, _ := start(t, m)
	probes <- probeResult{inventory: probed(func(inv *inventory.Inventory) {
		inv.GPUs = []device.GPU{{UUID: "GPU-a", Trouble: "reset me"}, {Index: 1, UUID: "GPU-b"}}
	})}
	// The watcher reports its GPUs in order, so a sample of the first would have come by now.
	require.Eventually(t, func() bool {
		_, sampled := m.Loads()["GPU-b"]
		return sampled
	}, patience, poll)
	require.NotContains(t, m.Loads(), "GPU-a")
}

func TestAWatcherThatHasEndedLeavesNoSamplesAndIsReplacedLater(t *testing.T) {
	m := open(t, XidPolicy{})
	m.takeProbe(probeResult{inventory: probed(func(inv *inventory.Inventory) { inv.GPUs[0].UUID = "GPU-crash" })})
	m.keepWatching(t.Context())
	m.takeObservation(<-m.observations)
	require.Len(t, m.Loads(), 1)
	require.Eventually(t, func() bool { return len(m.watcher.ended) > 0 }, patience, poll)

	m.keepWatching(t.Context())
	require.Empty(t, m.Loads())
	m.keepWatching(t.Context())
	require.Nil(t, m.watcher, "a driver that crashes each watcher must not be loaded twice a second")
	m.nextWatcher = time.Now()
	m.keepWatching(t.Context())
	require.Equal(t, "GPU-crash", (<-m.observations).UUID)
}
