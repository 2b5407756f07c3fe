// Package pluginstatus is the file through which the device plugin, which has no access to the API
// server, tells the installer what to publish on the Node.
package pluginstatus

// Format is the version of the file.
const Format = 1

// Status is the file's content, as JSON.
type Status struct {
	Format int `json:"format"`
	// Labels describe the GPUs. Each key has the prefix "nvidia.com/". Labels is nil until a probe
	// has succeeded.
	Labels map[string]string `json:"labels,omitempty"`
	// Unhealthy holds the reason for each stored fault, by the UUID of a GPU or MIG device. A GPU
	// that has never told its UUID is listed by its bus id.
	Unhealthy map[string]string `json:"unhealthy,omitempty"`
	// NotReady says why the plugin offers none of the node's devices, or not all of them. It is empty
	// if /healthz answers "ok".
	NotReady string `json:"notReady,omitempty"`
	// ConfigError says why the plugin has refused its config file as it is now, and still serves
	// the last good one.
	ConfigError string `json:"configError,omitempty"`
	// Missing says which features the DRA driver has to do without on this cluster.
	Missing []string `json:"missing,omitempty"`
	// Starting is set until the plugin has first registered with kubelet or found a reason why it
	// cannot, and Stopped once it has shut down. The other fields say nothing new then.
	Starting bool `json:"starting,omitempty"`
	Stopped  bool `json:"stopped,omitempty"`
}
