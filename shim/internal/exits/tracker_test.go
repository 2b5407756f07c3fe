package exits

import (
	"os/exec"
	"testing"

	"github.com/containerd/go-runc"
	"github.com/stretchr/testify/require"
)

const noSuchPid = 1 << 23

func TestAnExitReachesItsOwnerWhicheverComesFirst(t *testing.T) {
	var tracker Tracker
	launch := tracker.Launch()
	tracker.Reaped(runc.Exit{Pid: noSuchPid, Status: 1})
	early, late := launch.Claim(noSuchPid), launch.Claim(noSuchPid+1)
	launch.Close()
	require.Empty(t, late)

	// Nobody is receiving from the channel yet, and Reaped must not block.
	tracker.Reaped(runc.Exit{Pid: noSuchPid + 1, Status: 2})
	tracker.Reaped(runc.Exit{Pid: noSuchPid + 1, Status: 3})
	require.Equal(t, 1, (<-early).Status)
	require.Equal(t, 2, (<-late).Status)
	require.Empty(t, tracker.claimed)
	require.Empty(t, tracker.launches)
}

func TestTheExitOfAnEarlierProcessWithTheSamePidIsNotDelivered(t *testing.T) {
	child := exec.Command("true")
	require.NoError(t, child.Start())
	defer child.Wait()

	var tracker Tracker
	tracker.Reaped(runc.Exit{Pid: noSuchPid})
	launch := tracker.Launch()
	defer launch.Close()
	tracker.Reaped(runc.Exit{Pid: child.Process.Pid})
	require.Empty(t, launch.Claim(noSuchPid), "reaped before the launch")
	require.Empty(t, launch.Claim(child.Process.Pid), "still our child")
}
