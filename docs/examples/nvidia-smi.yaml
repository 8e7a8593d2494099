# A pod that gets one GPU from the device plugin. The container runtime adds nvidia-smi to it.
apiVersion: v1
kind: Pod
metadata:
  name: nvidia-smi
spec:
  restartPolicy: Never
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: nvidia-smi
      image: ubuntu:24.04
      command: [nvidia-smi]
      resources:
        limits:
          nvidia.com/gpu: 1
