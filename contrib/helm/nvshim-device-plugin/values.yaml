# The name under which `make image` packs it.
image: localhost/nvshim-device-plugin:local
imagePullSecrets: []

runtimeClass:
  name: nvidia
  handler: nvidia
  create: true

# A config file in the format of NVIDIA's device plugin, without its version.
config: {}
# Flags of `nvshim device-plugin`.
args: []

# Needed on nodes whose accept_env_when_unprivileged setting is false.
sysAdmin: false

metrics:
  # Serves /metrics on the pod's address. They name the pods that hold GPUs.
  expose: false

# The plugin's pod cannot start on a node without the runtime or a driver, so in
# a mixed cluster select the GPU nodes here.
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

# kubelet's --root-dir. Device plugins meet it under /var/lib/kubelet regardless.
kubeletRoot: /var/lib/kubelet
