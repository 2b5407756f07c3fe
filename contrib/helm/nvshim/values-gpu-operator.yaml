# Values for running beside GPU Operator 26.7 or later, in place of its toolkit, its device plugin and
# its feature discovery. docs/gpu-operator.md has the steps, and the values for the operator's chart.

settings:
  # The operator's driver container loads the kernel modules, with its own parameters. A module that
  # the runtime loaded during a driver upgrade would get in its way.
  load_modules: false
  # The operator's pods that use GPUs are privileged, so they need no entry here. The dry run prints
  # the entries for any other pods.
  trusted_pods: []

runtime:
  replaceToolkit: true

runtimeClass:
  # The operator owns the class nvidia, and would overwrite the chart's.
  create: false

devicePlugin:
  # Before a driver upgrade or a MIG change, the operator changes this label and waits for the pods
  # that select on it to end. The installer holds no GPU, so it stays. With dra.enabled, the DRA driver
  # has this selector too. Drain the node first then, because pods with claims cannot end without it.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
  # This must match the operator's value mig.strategy. As there, it overrides the plugin's configs.
  args: [--mig-strategy=single]
