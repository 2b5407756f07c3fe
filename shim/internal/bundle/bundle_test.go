package bundle

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// The bundles of running containers hold this record. It must stay readable, so never edit it.
const recordFormat1 = `{"format":1,"runtime":{"binary":"crun","root":"/run/r/ns","systemdCgroup":true},"exit":{"pid":7,"status":42,"at":"2026-01-02T03:04:05Z"},"deleted":true}`

func TestRecordsOfFormat1AreRead(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/task.json", []byte(recordFormat1), 0o600))
	record, err := ReadRecord(dir)
	require.NoError(t, err)
	require.Equal(t, Record{
		Format:  1,
		Runtime: Runtime{Binary: "crun", Root: "/run/r/ns", SystemdCgroup: true},
		Exit:    &Exit{Pid: 7, Status: 42, At: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)},
		Deleted: true,
	}, record)

	require.NoError(t, os.WriteFile(dir+"/task.json", []byte(`{"format":2}`), 0o600))
	_, err = ReadRecord(dir)
	require.ErrorContains(t, err, "has format 2")
}

func TestTheStockShimsBundlesAreRead(t *testing.T) {
	dir := t.TempDir()
	_, err := ReadStockRecord(dir, "ns")
	require.ErrorIs(t, err, os.ErrNotExist)

	require.NoError(t, os.WriteFile(dir+"/runtime", nil, 0o600))
	record, err := ReadStockRecord(dir, "ns")
	require.NoError(t, err)
	require.Equal(t, Runtime{Binary: "runc", Root: "/run/containerd/runc/ns"}, record.Runtime)

	require.NoError(t, os.WriteFile(dir+"/runtime", []byte("crun"), 0o600))
	require.NoError(t, os.WriteFile(dir+"/options.json", []byte(`{"binary_name":"crun","root":"/r"}`), 0o600))
	record, err = ReadStockRecord(dir, "ns")
	require.NoError(t, err)
	require.Equal(t, Runtime{Binary: "crun", Root: "/r/ns"}, record.Runtime)
}

func TestOnlySliceTriplesAreSystemdCgroups(t *testing.T) {
	for _, c := range []struct {
		name, path string
		expected   bool
	}{
		{"slice:prefix:name is systemd's", "a.slice:cri:id", true},
		{"the slice may be left out", ":docker:id", true},
		{"an empty path is not systemd's", "", false},
		{"a folder inside a slice is not systemd's", "/a.slice/id", false},
		{"a folder with colons is not systemd's", "/a.slice:b:c", false},
		{"the first part must be a slice", "a:b:c", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			var spec Spec
			spec.Linux.CgroupsPath = c.path
			require.Equal(t, c.expected, spec.HasSystemdCgroup())
		})
	}
}

func TestTheGroupAnnotationOverridesTheSandbox(t *testing.T) {
	spec := Spec{Annotations: map[string]string{}}
	require.Equal(t, "id", spec.Group("id"))
	spec.Annotations["io.kubernetes.cri.sandbox-id"] = "pod"
	require.Equal(t, "pod", spec.Group("id"))
	spec.Annotations["io.containerd.runc.v2.group"] = "group"
	require.Equal(t, "group", spec.Group("id"))
}
