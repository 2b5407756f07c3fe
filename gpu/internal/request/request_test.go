package request

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
)

func TestRead(t *testing.T) {
	for value, expected := range map[string]*Request{
		"":            nil,
		" , ":         nil,
		"void":        nil,
		"all,void":    nil,
		"none":        {},
		"none,0":      {},
		"0,none,all":  {},
		"all":         {All: true},
		"ALL":         {All: true},
		"1, 0,,GPU-a": {IDs: []string{"1", "0", "GPU-a"}},
	} {
		request, requested := Read([]string{DevicesVariable + "=" + value}, nil)
		require.Equal(t, expected != nil, requested, "%q", value)
		if requested {
			require.Equal(t, *expected, request, "%q", value)
		}
	}
}

func TestOnlyTheLastValueOfTheExactVariableCounts(t *testing.T) {
	request, _ := Read([]string{DevicesVariable + "=all", DevicesVariable + "=1", DevicesVariable + "_X=all", DevicesVariable}, nil)
	require.Equal(t, Request{IDs: []string{"1"}}, request)

	_, requested := Read([]string{"PATH=/bin"}, nil)
	require.False(t, requested)
}

func TestASpecEditedThroughCDIMakesNoRequest(t *testing.T) {
	for path, expected := range map[string]bool{"/usr/bin/nvidia-ctk": false, "/usr/bin/nvidia-cdi-hook": false, "/usr/bin/other": true} {
		_, requested := Read([]string{DevicesVariable + "=all"}, &specs.Hooks{CreateContainer: []specs.Hook{{Path: path}}})
		require.Equal(t, expected, requested, path)
	}
}
