{{- $driver := .Values.driver }}
{{- $delegates := $driver.nvidiaDriverCRD.enabled }}
{{- $spec := pick $driver "repository" "image" "version" "env" "manager" }}
{{- $_ := set $spec "upgradePolicy" (pick $driver.upgradePolicy "autoUpgrade" "maxParallelUpgrades") }}
{{- $config := .Values.devicePlugin.config }}
{{- if .Values.clusterPolicy.deployCR }}
apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata:
  name: cluster-policy
  labels: {{ include "stand-in.labels" . }}
spec:
  operator: {runtimeClass: nvidia}
  daemonsets:
    labels: {helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}, app.kubernetes.io/managed-by: gpu-operator}
    priorityClassName: {{ .Values.daemonsets.priorityClassName }}
    tolerations: {{ toJson .Values.daemonsets.tolerations }}
  validator: {{ pick .Values.validator "repository" "image" "version" | toJson }}
  driver: {{ merge (dict "enabled" $driver.enabled "useNvidiaDriverCRD" $delegates) ($delegates | ternary (pick $spec "upgradePolicy") $spec) | toJson }}
  devicePlugin: {enabled: false, config: {name: {{ quote $config.name }}}}
  {{- range list "toolkit" "gfd" "dcgm" "dcgmExporter" "migManager" "nodeStatusExporter" }}
  {{ . }}: {enabled: false}
  {{- end }}
{{- end }}
{{- if and $delegates $driver.nvidiaDriverCRD.deployDefaultCR }}
---
apiVersion: nvidia.com/v1alpha1
kind: NVIDIADriver
metadata: {name: default}
spec: {{ merge (dict "default" true "tolerations" .Values.daemonsets.tolerations) $spec | toJson }}
{{- end }}
{{- if $config.create }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $config.name }}
  labels: {{ include "stand-in.labels" . }}
data: {{ toJson $config.data }}
{{- end }}
