package pluginconfig

import (
	"math/big"
	"regexp"
	"slices"
	"strings"

	"nvshim/gpu/deviceplugin"
	"nvshim/internal/problem"
)

// replicaMemory reads the keys memory and fallback of a time-slicing entry.
func replicaMemory(memory, fallback value) (bytes uint64, choice string) {
	if memory.node != nil {
		var valid bool
		if bytes, valid = parseQuantity(memory.text()); !valid {
			memory.expected("a size of at least 1Mi with the unit Mi, Gi, M or G, such as 10Gi")
		}
	}
	if fallback.node == nil {
		return bytes, ""
	}
	choice = strings.ToLower(fallback.text())
	choices := []string{deviceplugin.FallbackNone, deviceplugin.FallbackWhole, deviceplugin.FallbackSchedulingOnly}
	switch {
	case !slices.Contains(choices, choice):
		fallback.expected("one of " + strings.Join(choices, ", "))
	case memory.node == nil:
		fallback.fail(problem.Causef("the item has no memory to fall back from").Remedyf("add the key memory, or remove this one"))
	}
	return bytes, choice
}

// parseQuantity reads a size as Kubernetes writes it, and rounds it down to whole MiB. It refuses
// what people mean in different ways: "GB", which nvidia-smi's users take for GiB, and a number
// without a unit, which is bytes in Kubernetes but MiB in NVIDIA's variables.
func parseQuantity(text string) (bytes uint64, valid bool) {
	match := regexp.MustCompile(`^(\d{1,15}(?:\.\d{1,9})?|\.\d{1,9})\pZ?(?:([kMGT])|(?i:([KMGT])iB?))$`).FindStringSubmatch(strings.TrimSpace(text))
	if match == nil {
		return 0, false
	}
	base := int64(1024)
	if match[2] != "" {
		base = 1000
	}
	// The pattern has admitted only decimal numbers.
	size, _ := new(big.Rat).SetString(match[1])
	for range 1 + strings.Index("KMGT", strings.ToUpper(match[2]+match[3])) {
		size.Mul(size, big.NewRat(base, 1))
	}
	whole := new(big.Int).Quo(size.Num(), size.Denom())
	bytes = whole.Uint64() >> 20 << 20
	return bytes, whole.IsUint64() && bytes > 0
}
