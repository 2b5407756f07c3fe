# cgroupDriver is left out, so kubelet uses systemd only for as long as containerd tells it to.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the sandbox can reach this kubelet.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
resolvConf: ""
runtimeRequestTimeout: 10m
