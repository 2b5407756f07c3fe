# The plugin's image. The default is the name that `make image` gives it.
image: localhost/nvshim-device-plugin:local
imagePullSecrets: []

runtimeClass:
  name: nvidia
  handler: nvidia
  create: true

# The content of the plugin's config file, in the format of NVIDIA's device plugin. Leave
# out the key "version", which the chart adds.
config: {}
# Additional flags for `nvshim device-plugin`.
args: []

# Gives the plugin CAP_SYS_ADMIN, which it needs on nodes whose accept_env_when_unprivileged
# setting is false.
sysAdmin: false

# The SELinux type of the plugin's container. It must be allowed to connect to kubelet and to
# write to the host's folders that the pod mounts. Nodes without SELinux ignore this value.
seLinuxOptions:
  type: spc_t

metrics:
  # Serves /metrics on the pod's IP address, and not only on localhost. The metrics reveal
  # the names of the pods that hold GPUs.
  expose: false

# The plugin's pod cannot start on a node that lacks the runtime or the driver. If only some
# nodes of the cluster have GPUs, select those nodes here.
nodeSelector: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
priorityClassName: system-node-critical
resources:
  requests:
    cpu: 10m
    memory: 64Mi

# The value of kubelet's --root-dir, which locates the pod-resources socket. kubelet's
# socket for device plugins is always under /var/lib/kubelet, whatever that flag says.
kubeletRoot: /var/lib/kubelet
