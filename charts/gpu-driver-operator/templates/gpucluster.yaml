{{- if .Values.gpuCluster.deployCR }}
{{- if and .Values.driver.enabled (not .Values.driver.nvidiaDriverCRD.enabled) (not .Values.clusterPolicy.deployCR) }}
{{- fail "a GPUCluster has no driver of its own: set driver.nvidiaDriverCRD.enabled=true, or driver.enabled=false" }}
{{- end }}
apiVersion: nvidia.com/v1alpha1
kind: GPUCluster
metadata:
  name: gpu-cluster
  labels: {{- include "operator.labels" . | nindent 4 }}
  {{- include "resource.annotations" . | nindent 2 }}
spec:
  draDriver: {}
  dcgmExporter:
    enabled: false
  {{- /* NVIDIA's CRD lacks this field, so the default is left out. */}}
  {{- if ne (.Values.hostPaths.rootFS | default "/") "/" }}
  hostPaths:
    rootFS: {{ quote .Values.hostPaths.rootFS }}
  {{- end }}
{{- end }}
