{{- $values := (include "unused.split" . | fromJson).kept }}
{{- if $values.clusterPolicy.deployCR }}
{{- $driver := $values.driver }}
apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata:
  name: cluster-policy
  labels: {{- include "operator.labels" . | nindent 4 }}
  {{- include "resource.annotations" . | nindent 2 }}
spec:
  operator:
    use_ocp_driver_toolkit: {{ $values.operator.use_ocp_driver_toolkit | default false }}
  hostPaths:
    rootFS: {{ $values.hostPaths.rootFS | default "/" | quote }}
  psa:
    enabled: {{ $values.psa.enabled | default false }}
  sandboxWorkloads: {{- pick $values.sandboxWorkloads "enabled" "defaultWorkload" "mode" | toYaml | nindent 4 }}
  {{- /* No chart version among the labels: upgrading the chart must not touch the driver pods. */}}
  {{- $pods := include "resource.pods" $values.daemonsets | fromJson }}
  {{- with $values.daemonsets.updateStrategy }}{{ $_ := set $pods "updateStrategy" . }}{{ end }}
  {{- with $values.daemonsets.rollingUpdate }}{{ $_ := set $pods "rollingUpdate" (include "value.textMap" . | fromJson) }}{{ end }}
  daemonsets: {{- toYaml $pods | nindent 4 }}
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
  {{- /* Not deployed by this operator. NVIDIA's CRD requires some of the keys, and absent often means on. */}}
  {{- range list "toolkit" "devicePlugin" "dcgm" "dcgmExporter" "gfd" "nodeStatusExporter" "cdi" "migManager" "vfioManager" "vgpuDeviceManager" "sandboxDevicePlugin" "kataSandboxDevicePlugin" "kataManager" "ccManager" }}
  {{ . }}:
    enabled: false
  {{- end }}
{{- end }}
