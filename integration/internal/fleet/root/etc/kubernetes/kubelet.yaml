# cgroupDriver is left out, so kubelet uses systemd only for as long as containerd tells it to.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the sandbox can reach this kubelet.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
# Nothing serves this address. Without one, every pod gets a warning event.
clusterDNS: [10.96.0.10]
# The machine's own load must not evict pods.
enforceNodeAllocatable: []
evictionHard: {memory.available: 0%}
imageGCHighThresholdPercent: 100
# Tests wait for a changed node status, a changed ConfigMap volume and a restarted container.
nodeStatusUpdateFrequency: 1s
nodeStatusReportFrequency: 5m
syncFrequency: 3s
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 1s}
