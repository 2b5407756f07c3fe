package setup

import (
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/cmd/internal/containerd"
)

func TestClaimsNeedAContainerdThatReadsTheDriversCDIFiles(t *testing.T) {
	for _, c := range []struct {
		name             string
		isOn             bool
		folders, refusal string
	}{
		{"the default folders do", true, `["/etc/cdi", "/var/run/cdi"]`, ""},
		{"another spelling does", true, `["/run/cdi/"]`, ""},
		{"CDI must be on", false, `["/var/run/cdi"]`, "enable_cdi"},
		{"other folders do not", true, `["/etc/cdi"]`, "cdi_spec_dirs leaves out /var/run/cdi"},
	} {
		t.Run(c.name, func(t *testing.T) {
			err := checkClaimsReachPods(containerd.Live{CDIEnabled: c.isOn}, containerd.Effective{"plugins io.containerd.cri.v1.runtime cdi_spec_dirs": c.folders})
			if c.refusal == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.refusal)
			}
		})
	}
}
