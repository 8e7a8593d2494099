{{/* The keys that the chart acts on, by the path of their section. */}}
{{- define "unused.known" -}}
{{- $container := "enabled repository image version imagePullPolicy imagePullSecrets args env" -}}
"": >-
  operator clusterPolicy gpuCluster keepResources driver daemonsets gds gdrcopy sandboxWorkloads vgpuManager
  hostPaths psa platform resourceQuota extraObjects nameOverride global deployComponents uninstall
  {{ include "components.sections" . }}
operator: >-
  repository image version imagePullPolicy imagePullSecrets replicas env labels annotations priorityClassName
  nodeSelector tolerations affinity resources logging use_ocp_driver_toolkit upgradeCRD cleanupCRD
  keepSharedLabels observe metrics runtimeClass kuredDaemonSets
operator.logging: level timeEncoding develMode
operator.metrics: serviceMonitor prometheusRule dashboard
operator.metrics.serviceMonitor: enabled interval scrapeTimeout honorLabels additionalLabels relabelings
clusterPolicy: deployCR
gpuCluster: deployCR
driver: >-
  {{ $container }} nvidiaDriverCRD osTag kernelModuleType usePrecompiled startupTaint startupProbe livenessProbe
  readinessProbe rdma resources hostNetwork secretEnv repoConfig certConfig kernelModuleConfig virtualTopology
  licensingConfig manager upgradePolicy buildCache
driver.nvidiaDriverCRD: enabled deployDefaultCR driverType nodeSelector daemonsets
driver.manager: repository image version imagePullPolicy imagePullSecrets env
daemonsets: labels annotations priorityClassName tolerations podSecurityContext updateStrategy rollingUpdate
gds: {{ $container }}
gdrcopy: {{ $container }}
sandboxWorkloads: enabled defaultWorkload mode
vgpuManager: {{ $container }} resources hostNetwork kernelModuleConfig driverManager
vgpuManager.driverManager: imagePullPolicy imagePullSecrets env
psa: enabled
platform: openshift
{{- end -}}

{{/* The paths of the given values that the chart does not act on, as a JSON list. */}}
{{- define "unused.paths" -}}
{{- $unused := concat (include "unused.split" . | fromJson).dropped (include "components.split" . | fromJson).dropped -}}
{{- range $path, $known := include "unused.known" . | fromYaml -}}
{{- $steps := splitList "." $path | compact -}}
{{- $section := $.Values -}}
{{- range $steps }}{{ $section = get $section . | default dict }}{{ end -}}
{{- range $key, $_ := $section -}}
{{- if not (has $key (splitList " " $known)) }}{{ $unused = append $unused (append $steps $key | join ".") }}{{ end -}}
{{- end -}}
{{- end -}}
{{- $unused | uniq | sortAlpha | toJson -}}
{{- end -}}

{{/*
As JSON: .kept, the values without the keys that the resources have no field for, and .dropped, the paths of those.
Blocks such as driver.upgradePolicy are copied whole, and the API server would refuse a key left over in one.
*/}}
{{- define "unused.split" -}}
{{- $sections := include "values.driverSchemas" . | fromJson -}}
{{- $result := dict "kept" (deepCopy .Values) "dropped" list -}}
{{- range $name, $section := pick $result.kept "driver" "daemonsets" "gds" "gdrcopy" "vgpuManager" -}}
{{- range $key, $schema := (get $sections $name).properties -}}
{{- include "unused.prune" (dict "value" (get $section $key) "schema" $schema "path" (printf "%s.%s" $name $key) "result" $result) -}}
{{- end -}}
{{- end -}}
{{- toJson $result -}}
{{- end -}}

{{/* Takes out of .value the keys that .schema lacks, and adds their paths, below .path, to .result.dropped. */}}
{{- define "unused.prune" -}}
{{- if and .schema.properties (kindIs "map" .value) -}}
{{- range $key, $value := .value -}}
{{- $path := printf "%s.%s" $.path $key -}}
{{- with get $.schema.properties $key -}}
{{- include "unused.prune" (dict "value" $value "schema" . "path" $path "result" $.result) -}}
{{- else -}}
{{- $_ := unset $.value $key -}}
{{- $_ = set $.result "dropped" (append $.result.dropped $path) -}}
{{- end -}}
{{- end -}}
{{- else if and .schema.items (kindIs "slice" .value) -}}
{{- range $index, $item := .value -}}
{{- include "unused.prune" (dict "value" $item "schema" $.schema.items "path" (printf "%s[%d]" $.path $index) "result" $.result) -}}
{{- end -}}
{{- end -}}
{{- end -}}
