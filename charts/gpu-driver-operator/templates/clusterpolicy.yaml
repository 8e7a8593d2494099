{{- include "values.normalise" . -}}
{{- $values := (include "unused.split" . | fromJson).kept }}
{{- if $values.clusterPolicy.deployCR }}
{{- $driver := $values.driver }}
{{- $components := (include "components.split" . | fromJson).kept }}
apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata:
  name: cluster-policy
  labels: {{- include "operator.labels" . | nindent 4 }}
  {{- with include "resource.annotations" . | fromJson }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  operator:
    runtimeClass: {{ $components.operator.runtimeClass | default "nvidia" | quote }}
    use_ocp_driver_toolkit: {{ $values.operator.use_ocp_driver_toolkit | default false }}
  hostPaths: {{- merge ($components.hostPaths | default dict) (dict "rootFS" "/") | toYaml | nindent 4 }}
  psa:
    enabled: {{ $values.psa.enabled | default false }}
  sandboxWorkloads: {{- include "value.compact" (pick $values.sandboxWorkloads "enabled" "defaultWorkload" "mode") | fromJson | toYaml | nindent 4 }}
  daemonsets: {{- include "resource.daemonsets" $values.daemonsets | fromJson | toYaml | nindent 4 }}
  driver:
    enabled: {{ $driver.enabled | default false }}
    useNvidiaDriverCRD: {{ $driver.nvidiaDriverCRD.enabled | default false }}
    {{- if $driver.nvidiaDriverCRD.enabled }}
    upgradePolicy: {{- include "resource.upgradePolicy" $driver.upgradePolicy | fromJson | toYaml | nindent 6 }}
    {{- else }}
    {{- include "resource.driver" $driver | fromJson | toYaml | nindent 4 }}
    {{- with ($driver.repoConfig).configMapName }}
    repoConfig:
      configMapName: {{ quote . }}
    {{- end }}
    {{- with ($driver.virtualTopology).config }}
    virtualTopology:
      config: {{ quote . }}
    {{- end }}
    {{- with include "resource.licensing" (dict "values" $driver.licensingConfig "configMapField" "configMapName") }}
    licensingConfig: {{ . }}
    {{- end }}
    {{- end }}
  {{- range $name, $sidecar := pick $values "gds" "gdrcopy" }}
  {{ $name }}: {{- include "resource.sidecar" $sidecar | fromJson | toYaml | nindent 4 }}
  {{- end }}
  {{- with $values.vgpuManager }}
  vgpuManager:
    {{- include "resource.sidecar" . | fromJson | toYaml | nindent 4 }}
    hostNetwork: {{ .hostNetwork | default false }}
    driverManager: {{ include "resource.manager" .driverManager }}
    {{- with .resources }}
    resources: {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with (.kernelModuleConfig).name }}
    kernelModuleConfig:
      name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- $sections := pick $components "cdi" "toolkit" "devicePlugin" "gfd" "dcgm" "dcgmExporter" "migManager" "nodeStatusExporter" }}
  {{- $off := list "kataManager" }}
  {{- range include "components.forMachines" . | splitList " " }}
  {{- if $values.sandboxWorkloads.enabled }}{{ $_ := set $sections . (get $components .) }}{{ else }}{{ $off = append $off . }}{{ end }}
  {{- end }}
  {{- if include "components.policyHasNodes" . }}
  {{- if eq (include "components.managed" .) "Absent" }}
  {{- /* Until it stops, it would put this profile on the nodes, for someone else's MIG manager to apply. */}}
  {{- $_ := set $sections.migManager.config "default" "" }}
  {{- end }}
  {{- merge $sections (pick $components "mig" "validator") | toYaml | nindent 2 }}
  {{- else }}
  {{- $off = concat (keys $sections | sortAlpha) $off }}
  {{- end }}
  {{- range $off }}
  {{ . }}:
    enabled: false
  {{- end }}
{{- end }}
