package cluster

import (
	"slices"
	"strings"
)

// Gate is a feature gate to turn on. Every program of a cluster must get the same ones.
type Gate string

const deviceTaints Gate = "DRADeviceTaints"

// DRAGates returns the gates that the DRA driver can use, and that Kubernetes 1.34 has off.
func DRAGates() []Gate {
	return []Gate{"DRAConsumableCapacity", "DRAExtendedResource", deviceTaints, "ResourceHealthStatus"}
}

// GateFlag returns the flag that turns the gates on. Without gates, the flag changes nothing.
func GateFlag(gates []Gate) string {
	var settings []string
	for _, gate := range gates {
		settings = append(settings, string(gate)+"=true")
	}
	return "--feature-gates=" + strings.Join(settings, ",")
}

// KubeletEnvironment returns the text of KubeletEnvironmentFile.
func KubeletEnvironment(gates []Gate) string {
	return "KUBELET_GATES=" + GateFlag(gates) + "\n"
}

// KubeletEnvironmentFile is read by kubelet's unit, on the nodes that have systemd.
const KubeletEnvironmentFile = "/etc/kubernetes/kubelet.env"

// apiFlag turns on the APIs that the gates need. With device taints and without their API, the
// scheduler places no pod at all.
func apiFlag(gates []Gate) string {
	if slices.Contains(gates, deviceTaints) {
		return "--runtime-config=resource.k8s.io/v1alpha3=true"
	}
	return "--runtime-config="
}
