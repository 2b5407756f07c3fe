//go:build integration && (kubernetes || node)

package integration

import (
	"cmp"
	"fmt"
	"strings"
)

// The manifests in this file have the form of the samples of NVIDIA's DRA driver.

// oneGPUClaim is the devices of a claim for any whole GPU.
const oneGPUClaim = "requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}]"

// claimWhere is the devices of a claim for one device of the class, whose attributes are known as "gpu".
func claimWhere(class, condition, more string) string {
	return fmt.Sprintf(`requests: [{name: gpu, exactly: {%s deviceClassName: %s, selectors: [{cel: {expression: "cel.bind(gpu, device.attributes['gpu.nvidia.com'], %s)"}}]}}]`,
		more, class, condition)
}

func shareOf(memory string) string {
	return "capacity: {requests: {memory: " + memory + "}},"
}

func resourceClaim(name, devices string) string {
	return fmt.Sprintf("---\n{apiVersion: resource.k8s.io/v1, kind: ResourceClaim, metadata: {name: %s}, spec: {devices: {%s}}}\n", name, devices)
}

func claimTemplate(name, devices string) string {
	return fmt.Sprintf("---\n{apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, metadata: {name: %s}, spec: {spec: {devices: {%s}}}}\n", name, devices)
}

// claimPod is a pod that names no RuntimeClass. Its text fields are YAML.
type claimPod struct {
	name string
	// The pod uses the ResourceClaim named claim, or else has one of its own with these devices.
	claim, devices string
	// containers are the names of those that have the claim. The default is main.
	containers []string
	// script runs after report.
	script, container, spec string
}

func (p claimPod) String() string {
	template, source := "", "resourceClaimName: "+p.claim
	if p.claim == "" {
		template, source = claimTemplate(p.name, cmp.Or(p.devices, oneGPUClaim)), "resourceClaimTemplateName: "+p.name
	}
	var containers []string
	for _, name := range append(p.containers, "main")[:max(1, len(p.containers))] {
		spec := containerSpec(name, "", cmp.Or(p.script, "trap exit TERM; sleep 1000 & wait"), p.container)
		containers = append(containers, strings.Replace(spec, "resources: {", "resources: {claims: [{name: gpu}], ", 1))
	}
	return fmt.Sprintf("%s---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s resourceClaims: [{name: gpu, %s}], containers: [%s]}}\n",
		template, p.name, p.spec, source, strings.Join(containers, ", "))
}

func manifestOf(pods ...claimPod) string {
	var manifest strings.Builder
	for _, p := range pods {
		manifest.WriteString(p.String())
	}
	return manifest.String()
}

// slicesQuery prints a line "NAME UUID SHARES TAINTS" for each device of the cluster.
var slicesQuery = []string{"get", "resourceslices", `--output=jsonpath={range .items[*].spec.devices[?(@.attributes.type.string!="padding")]}{.name} {.attributes.uuid.string} {.attributes.memoryShares.string} {.taints[*].key}{.taints[*].value}{"\n"}{end}`}

// claimFiles is a script that lists the files of the prepared claims, and any draft of one.
const claimFiles = `find /run/cdi /var/lib/containerd-shim-nvidia/plugin/claims -type f ! -name numbers.json ! -name nvshim.yaml`
