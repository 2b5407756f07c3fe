# One image serves all of the chart's pods.
image:
  repository: localhost/nvshim
  # The default is the chart's appVersion. A digest takes the place of the tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The keys of each node's settings file, such as driver_root or trusted_pods. The chart adds its
# own device plugin and DRA driver to trusted_pods. Unlike the file's default, it trusts no namespace.
settings:
  trusted_namespaces: []
  trusted_pods: []

runtime:
  # Makes the runtime the default on GPU nodes. If false, pods that name no RuntimeClass stay on
  # the node's default runtime, and get their GPUs through CDI.
  default: true
  # Allows the installer to replace the handlers that run NVIDIA's runtime. Without it, a node that
  # has a handler named nvidia already is left alone, and says so in its condition NvshimReady.
  replaceToolkit: false

runtimeClass:
  name: nvidia
  # A class of that name that exists already is used as it is. `helm template` cannot see one, so
  # set this to false there.
  create: true

installer:
  # Logs what would change on each node, and which pods would lose their GPUs. Installs nothing.
  dryRun: false
  # The programs go into the subfolder bin. The path must end in /nvshim, be on disk, and allow running programs.
  hostFolder: /opt/nvshim
  # The config file of kubelet's containerd, for nodes on which several daemons run.
  containerdConfig: ""
  # How long containerd may take to serve again, before it gets its old config back.
  restartTimeout: 2m
  resources:
    requests:
      cpu: 5m
      memory: 20Mi

devicePlugin:
  # The config for the nodes without the label nvidia.com/device-plugin.config, in the format of
  # NVIDIA's device plugin. Its name is "default".
  config: {}
  # More configs, by the label's value.
  configs: {}
  # A ConfigMap in the chart's namespace, to use in place of config and configs.
  existingConfigMap: ""
  # The name of the config for the nodes without the label. If it is empty, they get the config
  # named "default", or else the only one.
  defaultConfig: ""
  # Additional flags for `nvshim device-plugin`.
  args: []
  # Further labels that a node needs for the plugin, but not for the installer.
  nodeSelector: {}
  # Gives the plugin CAP_SYS_ADMIN, which it needs where NVIDIA's settings on the node forbid requests
  # from unprivileged containers. settings.accept_env_when_unprivileged=false implies it.
  sysAdmin: false
  # Lets the plugin see the node's processes, to tell how much memory each pod has of a shared GPU.
  hostPID: false
  # The value of kubelet's --root-dir, which locates the pod-resources socket.
  kubeletRoot: /var/lib/kubelet
  # The plugin runs as root only because root owns kubelet's folders. SELinux keeps an ordinary
  # container from kubelet's sockets and the host's folders.
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
    seccompProfile:
      type: RuntimeDefault
    seLinuxOptions:
      type: spc_t
  resources:
    requests:
      cpu: 10m
      memory: 64Mi

# The DRA driver gpu.nvidia.com, which needs Kubernetes 1.34 and a containerd with CDI. See docs/dra.md.
# Its pod takes nodeSelector, sysAdmin, hostPID, kubeletRoot, securityContext and resources from
# devicePlugin. The same keys here override those.
dra:
  # Runs the DRA driver in place of the device plugin.
  enabled: false
  sharing:
    # Lets a claim ask for a part of a GPU's memory. It needs the feature gate DRAConsumableCapacity.
    enabled: false
    # What to do with a device on which no limit can be enforced. "whole" offers it unshared, and
    # "scheduling-only" offers shares that only steer the scheduler.
    fallback: whole
  # The GPUs not to offer, by index, UUID or PCI bus id.
  excludeDevices: []
  # Additional flags for `nvshim dra`.
  args: []
  deviceClasses:
    # Creates gpu.nvidia.com, mig.nvidia.com and vfio.gpu.nvidia.com. A class that exists already is
    # used as it is. `helm template` cannot see one, so set this to false there.
    create: true
    # The resource that the class gpu.nvidia.com serves to pods without a claim, or "" for none. It
    # needs the feature gate DRAExtendedResource.
    extendedResourceName: nvidia.com/gpu

# The job that `helm uninstall` runs first.
removal:
  # How long it waits for the nodes. Keep this below the value of Helm's --timeout.
  timeout: 4m
  resources:
    requests:
      cpu: 10m
      memory: 64Mi

# These apply to the installer, and to the device plugin or DRA driver. The installer itself finds out
# which nodes have GPUs, so it needs no selector for that.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podLabels: {}
podAnnotations: {}
# How many nodes an upgrade or a rollback works on at a time.
maxUnavailable: 10%

# Confines each installer's token to its own Node, and each DRA driver's to that node's ResourceSlices.
# It applies from Kubernetes 1.30 on.
admissionPolicy:
  enabled: true

metrics:
  # Serves the /metrics of the plugin or DRA driver on its pod's IP address, and not only on localhost.
  # The metrics reveal the names of the pods that hold GPUs.
  expose: false

# Has Prometheus Operator scrape the installer, and the plugin or DRA driver. It implies metrics.expose.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
