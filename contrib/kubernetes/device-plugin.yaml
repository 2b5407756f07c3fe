---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nvshim-device-plugin
  namespace: kube-system
data:
  config.yaml: |
    version: v1

---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nvshim-device-plugin
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nvshim-device-plugin
      app.kubernetes.io/instance: nvshim
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nvshim-device-plugin
        app.kubernetes.io/instance: nvshim
    spec:
      runtimeClassName: nvidia
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: plugin
          image: localhost/nvshim-device-plugin:local
          imagePullPolicy: IfNotPresent
          args:
            - --config-file=/etc/device-plugin/config.yaml
          env:
            # The shim grants this request only if it trusts the pod. See the
            # trusted_namespaces setting.
            - name: NVIDIA_VISIBLE_DEVICES
              value: management.nvidia.com/gpu=all
            # The plugin offers no GPU while the node's settings are invalid. An older image
            # would refuse the flag --host-settings, but ignores this variable.
            - name: HOST_SETTINGS
              value: /host/etc/containerd-shim-nvidia/config.toml
          readinessProbe:
            exec:
              command: [nvshim, device-plugin, ready]
            timeoutSeconds: 6
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          # The plugin runs as root only because root owns kubelet's folders.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            # SELinux keeps an ordinary container from kubelet's sockets and the host's folders.
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - {name: config, mountPath: /etc/device-plugin, readOnly: true}
            - {name: host-settings, mountPath: /host/etc/containerd-shim-nvidia, readOnly: true}
            - {name: inventory, mountPath: /run/containerd-shim-nvidia}
            - {name: health, mountPath: /var/lib/containerd-shim-nvidia/plugin}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: labels, mountPath: /etc/kubernetes/node-feature-discovery/features.d}
      volumes:
        - name: config
          configMap:
            name: nvshim-device-plugin
        - name: host-settings
          hostPath: {path: /etc/containerd-shim-nvidia, type: DirectoryOrCreate}
        - name: inventory
          emptyDir: {}
        - name: health
          hostPath: {path: /var/lib/containerd-shim-nvidia/plugin, type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
        - name: labels
          hostPath: {path: /etc/kubernetes/node-feature-discovery/features.d, type: DirectoryOrCreate}
