# A pod that adds two vectors on one GPU. If the GPU works, the pod's log ends with "Test
# PASSED".
apiVersion: v1
kind: Pod
metadata:
  name: vector-add
spec:
  runtimeClassName: nvidia
  restartPolicy: Never
  containers:
    - name: vector-add
      image: nvcr.io/nvidia/k8s/cuda-sample:vectoradd-cuda12.5.0
      resources:
        limits:
          nvidia.com/gpu: 1
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
