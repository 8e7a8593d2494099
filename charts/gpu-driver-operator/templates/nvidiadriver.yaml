{{- include "values.normalise" . -}}
{{- $values := (include "unused.split" . | fromJson).kept }}
{{- $driver := $values.driver }}
{{- $options := $driver.nvidiaDriverCRD }}
{{- if and $driver.enabled $options.enabled $options.deployDefaultCR }}
apiVersion: nvidia.com/v1alpha1
kind: NVIDIADriver
metadata:
  name: default
  annotations: {{- include "resource.removal" . | fromJson | toYaml | nindent 4 }}
spec:
  {{- /* A default instance may not have a selector. */}}
  default: {{ empty $options.nodeSelector }}
  {{- with $options.nodeSelector }}
  nodeSelector: {{ include "value.textMap" . }}
  {{- end }}
  driverType: {{ $options.driverType | default "gpu" }}
  {{- include "resource.driver" $driver | fromJson | toYaml | nindent 2 }}
  {{- $pods := $values.daemonsets }}
  {{- range $key, $value := $options.daemonsets }}{{ $_ := set $pods $key $value }}{{ end }}
  {{- with include "resource.pods" $pods | fromJson }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- with ($driver.repoConfig).configMapName }}
  repoConfig:
    name: {{ quote . }}
  {{- end }}
  {{- with ($driver.virtualTopology).config }}
  virtualTopologyConfig:
    name: {{ quote . }}
  {{- end }}
  {{- with include "resource.licensing" (dict "values" $driver.licensingConfig "configMapField" "name") }}
  licensingConfig: {{ . }}
  {{- end }}
  {{- range $name, $sidecar := pick $values "gds" "gdrcopy" }}
  {{- if $sidecar.enabled }}
  {{ $name }}: {{- include "resource.sidecar" $sidecar | fromJson | toYaml | nindent 4 }}
  {{- end }}
  {{- end }}
{{- end }}
