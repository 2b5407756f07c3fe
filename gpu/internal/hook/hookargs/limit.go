package hookargs

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// LimitHook returns the spec entry that has nvshim set the GPUs' memory limits.
func LimitHook(nvshim, nvmlPath string, soft, hard uint64, uuids []string) specs.Hook {
	flags := []string{"--nvml=" + nvmlPath, fmt.Sprint("--soft=", soft), fmt.Sprint("--hard=", hard)}
	return entry(nvshim, LimitVerb, append(flags, uuids...))
}

// LimitNodesHook is LimitHook for a caller that knows neither the GPUs' UUIDs nor NVML's path.
// nvshim looks both up. allocated holds further hard limits, by UUID.
func LimitNodesHook(nvshim string, soft, hard uint64, allocated map[string]uint64, minors []int) specs.Hook {
	flags := []string{fmt.Sprint("--soft=", soft), fmt.Sprint("--hard=", hard)}
	for _, uuid := range slices.Sorted(maps.Keys(allocated)) {
		flags = append(flags, fmt.Sprintf("--allocated=%s=%d", uuid, allocated[uuid]))
	}
	for _, minor := range minors {
		flags = append(flags, fmt.Sprint("--minor=", minor))
	}
	return entry(nvshim, LimitVerb, flags)
}

// Share is the part of one GPU's memory that a claim holds. All containers that have the share
// may use that much together.
type Share struct {
	// ID is the same for every container that has this share, and differs between shares.
	ID    string `json:"id"`
	UUID  string `json:"uuid"`
	Bytes uint64 `json:"bytes"`
}

const shareFlag = "--share="

// ShareHook returns the createRuntime hook that has nvshim hold a container to a share.
func ShareHook(nvshim, nvmlPath string, share Share) specs.Hook {
	return entry(nvshim, LimitVerb, []string{"--nvml=" + nvmlPath, fmt.Sprintf("%s%s,%d,%s", shareFlag, share.UUID, share.Bytes, share.ID)})
}

// ParseShare reads the value of the flag that ShareHook passes.
func ParseShare(value string) (Share, error) {
	uuid, rest, _ := strings.Cut(value, ",")
	size, id, _ := strings.Cut(rest, ",")
	bytes, err := strconv.ParseUint(size, 10, 64)
	if err != nil || uuid == "" || id == "" {
		return Share{}, fmt.Errorf("%.200q is not a share: expected UUID,BYTES,ID", value)
	}
	return Share{ID: id, UUID: uuid, Bytes: bytes}, nil
}

// SharesIn returns the shares of all entries that ShareHook has made, in their order.
func SharesIn(hooks []specs.Hook) ([]Share, error) {
	var shares []Share
	for _, h := range hooks {
		if !IsOurs(h) || h.Args[1] != LimitVerb {
			continue
		}
		for _, arg := range h.Args[2:] {
			if value, isShare := strings.CutPrefix(arg, shareFlag); isShare {
				share, err := ParseShare(value)
				if err != nil {
					return nil, err
				}
				shares = append(shares, share)
			}
		}
	}
	return shares, nil
}
