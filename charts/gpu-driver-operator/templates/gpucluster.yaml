{{- include "values.normalise" . -}}
{{- if .Values.gpuCluster.deployCR }}
{{- if and .Values.driver.enabled (not .Values.driver.nvidiaDriverCRD.enabled) (not .Values.clusterPolicy.deployCR) }}
{{- fail "a GPUCluster has no driver of its own: set driver.nvidiaDriverCRD.enabled=true, or driver.enabled=false" }}
{{- end }}
{{- $values := (include "unused.split" . | fromJson).kept }}
{{- $spec := pick (include "components.split" . | fromJson).kept "draDriver" "dcgm" "dcgmExporter" "hostPaths" }}
{{- $_ := set $spec "daemonsets" (include "resource.daemonsets" $values.daemonsets | fromJson) }}
{{- /* NVIDIA's CRD lacks these two fields, so their defaults are left out. */}}
{{- if $spec.draDriver.enabled }}{{ $_ = unset $spec.draDriver "enabled" }}{{ end }}
{{- if eq (($spec.hostPaths).rootFS | default "") "/" }}{{ $_ = unset $spec.hostPaths "rootFS" }}{{ end }}
apiVersion: nvidia.com/v1alpha1
kind: GPUCluster
metadata:
  name: gpu-cluster
  labels: {{- include "operator.labels" . | nindent 4 }}
  {{- with include "resource.annotations" . | fromJson }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
