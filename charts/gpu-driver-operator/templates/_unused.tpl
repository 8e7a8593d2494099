{{/* The keys that the chart acts on, by the path of their section. */}}
{{- define "unused.known" -}}
{{- $container := "enabled repository image version imagePullPolicy imagePullSecrets args env" -}}
"": >-
  operator clusterPolicy gpuCluster keepResources driver daemonsets gds gdrcopy sandboxWorkloads vgpuManager
  hostPaths psa platform extraObjects nameOverride global
operator: >-
  repository image version imagePullPolicy imagePullSecrets replicas env labels annotations priorityClassName
  nodeSelector tolerations affinity resources logging use_ocp_driver_toolkit upgradeCRD cleanupCRD
  keepSharedLabels metrics
clusterPolicy: deployCR
gpuCluster: deployCR
driver: >-
  {{ $container }} nvidiaDriverCRD osTag kernelModuleType usePrecompiled startupTaint startupProbe livenessProbe
  readinessProbe rdma resources hostNetwork secretEnv repoConfig certConfig kernelModuleConfig virtualTopology
  licensingConfig manager upgradePolicy
driver.nvidiaDriverCRD: enabled deployDefaultCR driverType nodeSelector
driver.manager: repository image version imagePullPolicy imagePullSecrets env
daemonsets: labels annotations priorityClassName tolerations podSecurityContext updateStrategy rollingUpdate
gds: {{ $container }}
gdrcopy: {{ $container }}
sandboxWorkloads: enabled defaultWorkload mode
vgpuManager: {{ $container }} resources hostNetwork kernelModuleConfig driverManager
vgpuManager.driverManager: imagePullPolicy imagePullSecrets env
hostPaths: rootFS
psa: enabled
platform: openshift
{{- end -}}

{{/* The paths of the given values that the chart does not act on, as a JSON list. */}}
{{- define "unused.paths" -}}
{{- $unused := list -}}
{{- range $path, $known := include "unused.known" . | fromYaml -}}
{{- $steps := splitList "." $path | compact -}}
{{- $section := $.Values -}}
{{- range $steps }}{{ $section = get $section . | default dict }}{{ end -}}
{{- range $key, $_ := $section -}}
{{- if not (has $key (splitList " " $known)) }}{{ $unused = append $unused (append $steps $key | join ".") }}{{ end -}}
{{- end -}}
{{- end -}}
{{- sortAlpha $unused | toJson -}}
{{- end -}}
