{{- define "components.sections" -}}
hostPaths cdi mig toolkit devicePlugin gfd dcgm dcgmExporter migManager nodeStatusExporter validator draDriver {{ include "components.forMachines" . }}
{{- end -}}

{{- define "components.forMachines" -}}
vfioManager vgpuDeviceManager sandboxDevicePlugin kataSandboxDevicePlugin ccManager
{{- end -}}

{{/*
The components' values, fitted to the CRDs and laid over their defaults. As JSON:
.kept, the sections as the resources take them; .configMaps, the data of each ConfigMap to make, by name;
.dropped, the paths of the values that do not fit. Stored values may hold anything under these keys, so nothing fails.
*/}}
{{- define "components.split" -}}
{{- $all := .Files.Get "defaults.yaml" | fromYaml -}}
{{- $defaults := dict "operator" (pick $all.operator "runtimeClass") -}}
{{- $given := dict "operator" (pick .Values.operator "runtimeClass") -}}
{{- range include "components.sections" . | splitList " " -}}
{{- $_ := set $defaults . (get $all .) -}}
{{- $_ = set $given . (index $.Values .) -}}
{{- end -}}
{{- $result := dict "dropped" list "configMaps" dict -}}
{{- $schema := dict "type" "object" "properties" (include "components.schemas" . | fromJson) -}}
{{- $kept := (include "components.fit" (dict "value" $given "default" $defaults "schema" $schema "path" "" "result" $result) | fromJson).value -}}

{{- range $section, $name := dict "devicePlugin" "nvidia-device-plugin-config" "dcgmExporter" "nvidia-dcgm-exporter-config" "migManager" "nvidia-mig-manager-config" -}}
{{- $config := (get $kept $section).config | default dict -}}
{{- if and $config.create $config.data -}}
{{- $_ := set $config "name" ($config.name | default $name) -}}
{{- $data := get $result.configMaps $config.name | default dict -}}
{{- range $key, $text := kindIs "map" $config.data | ternary $config.data (dict "dcgm-metrics.csv" $config.data) -}}
{{- $_ = set $data $key (kindIs "string" $text | ternary $text (toYaml $text)) -}}
{{- end -}}
{{- $_ = set $result.configMaps $config.name $data -}}
{{- else if $config.data -}}
{{- $_ := set $result "dropped" (append $result.dropped (printf "%s.config.data" $section)) -}}
{{- end -}}
{{- $_ := unset (unset $config "create") "data" -}}
{{- if not $config }}{{ $_ = unset (get $kept $section) "config" }}{{ end -}}
{{- end -}}
{{- set $result "kept" $kept | toJson -}}
{{- end -}}

{{/* The schema of each section: the CRDs', with what only the chart has and without what it leaves out. */}}
{{- define "components.schemas" -}}
{{- $schemas := dict -}}
{{- range list "gpuclusters" "clusterpolicies" -}}
{{- $crd := $.Files.Get (printf "crds/%s.yaml" .) | fromYaml -}}
{{- range $name, $schema := (first $crd.spec.versions).schema.openAPIV3Schema.properties.spec.properties -}}
{{- $_ := set $schemas $name $schema -}}
{{- end -}}
{{- end -}}
{{- range $name, $type := dict "devicePlugin" "object" "dcgmExporter" "string" "migManager" "object" -}}
{{- $_ := merge (get $schemas $name).properties.config.properties (dict "create" (dict "type" "boolean") "data" (dict "type" $type)) -}}
{{- end -}}
{{- /* These two run the operator's image. */ -}}
{{- range pick $schemas "validator" "nodeStatusExporter" -}}
{{- $_ := set . "properties" (omit .properties "repository" "image" "version") -}}
{{- end -}}
{{- $_ := set $schemas.vfioManager.properties.driverManager "properties" (pick $schemas.vfioManager.properties.driverManager.properties "env") -}}
{{- toJson (omit $schemas "driver" "daemonsets") -}}
{{- end -}}

{{/*
Takes .value, .default, .schema, .path and .result. Prints {"value": ...}, or {} if there is none.
A value that does not fit gives way to the default, and its path is added to .result.dropped.
*/}}
{{- define "components.fit" -}}
{{- $fitted := dict -}}
{{- if not (kindIs "invalid" .value) -}}
{{- $kind := get (dict "object" "components.fitObject" "array" "components.fitList") (.schema.type | default "") -}}
{{- $fitted = include ($kind | default "components.fitScalar") . | fromJson -}}
{{- if not $fitted }}{{ $_ := set .result "dropped" (append .result.dropped .path) }}{{ end -}}
{{- end -}}
{{- if and (not $fitted) (not (kindIs "invalid" .default)) }}{{ $fitted = dict "value" .default }}{{ end -}}
{{- toJson $fitted -}}
{{- end -}}

{{- define "components.fitObject" -}}
{{- $fields := .schema.properties | default dict -}}
{{- if not (kindIs "map" .value) -}}
{}
{{- else if not (or $fields (kindIs "map" .schema.additionalProperties)) -}}
{{- dict "value" .value | toJson -}}
{{- else -}}
{{- $defaults := .default | default dict -}}
{{- $object := deepCopy $defaults -}}
{{- range $key, $value := .value -}}
{{- $path := printf "%s.%s" $.path $key | trimPrefix "." -}}
{{- with get $fields $key | default $.schema.additionalProperties -}}
{{- $fitted := include "components.fit" (dict "value" $value "default" (index $defaults $key) "schema" . "path" $path "result" $.result) | fromJson -}}
{{- /* An empty field is left out, unless the CRD would fill it in again. */ -}}
{{- $isBlank := and $fields (has (toJson $fitted.value) (list "\"\"" "[]" "{}")) (not (contains "[" $path)) (not (hasKey . "default")) -}}
{{- if or (not $fitted) $isBlank }}{{ $_ := unset $object $key }}{{ else }}{{ $_ := set $object $key $fitted.value }}{{ end -}}
{{- else -}}
{{- $_ := set $.result "dropped" (append $.result.dropped $path) -}}
{{- end -}}
{{- end -}}
{{- dict "value" $object | toJson -}}
{{- end -}}
{{- end -}}

{{- define "components.fitList" -}}
{{- if kindIs "slice" .value -}}
{{- $items := list -}}
{{- range $index, $item := .value -}}
{{- with include "components.fit" (dict "value" $item "schema" $.schema.items "path" (printf "%s[%d]" $.path $index) "result" $.result) | fromJson -}}
{{- $items = append $items .value -}}
{{- end -}}
{{- end -}}
{{- dict "value" $items | toJson -}}
{{- else -}}
{}
{{- end -}}
{{- end -}}

{{/*
Quotes do not count, as in NVIDIA's chart: "false" is a boolean there, and 1 a string.
Only types are checked. The operator reports any other mistake in the resource's status.
*/}}
{{- define "components.fitScalar" -}}
{{- $type := .schema.type | default "string" -}}
{{- $text := include "value.text" .value -}}
{{- $value := $text -}}
{{- $fits := not (or (kindIs "map" .value) (kindIs "slice" .value)) -}}
{{- if eq $type "boolean" -}}
{{- $fits = has $text (list "true" "false") -}}
{{- $value = eq $text "true" -}}
{{- else if eq $type "integer" -}}
{{- $value = int64 $text -}}
{{- $fits = eq (toString $value) $text -}}
{{- else if and (hasSuffix ".version" .path) (kindIs "float64" .value) -}}
{{- /* As a number, 1.20 has already become 1.2. */ -}}
{{- $fits = not (contains "." $text) -}}
{{- end -}}
{{- $fits | ternary (dict "value" $value) dict | toJson -}}
{{- end -}}

{{/* Non-empty if nodes follow the chart's ClusterPolicy. Beside a GPUCluster, only those of its own driver do. */}}
{{- define "components.policyHasNodes" -}}
{{- $ownsDriver := and .Values.driver.enabled (not .Values.driver.nvidiaDriverCRD.enabled) -}}
{{- if and .Values.clusterPolicy.deployCR (or (not .Values.gpuCluster.deployCR) $ownsDriver) }}true{{ end -}}
{{- end -}}

{{/*
The condition ComponentsManaged of the chart's resource in the cluster: True, False, or Absent where an operator
that manages only drivers wrote its status. Empty if it has no status, if deployComponents asks for the components, and in `helm template`.
*/}}
{{- define "components.managed" -}}
{{- if and .Release.IsUpgrade (not .Values.deployComponents) -}}
{{- $live := dict -}}
{{- if .Values.clusterPolicy.deployCR }}{{ $live = lookup "nvidia.com/v1" "ClusterPolicy" "" "cluster-policy" -}}
{{- else }}{{ $live = lookup "nvidia.com/v1alpha1" "GPUCluster" "" "gpu-cluster" }}{{ end -}}
{{- with ($live.status).conditions -}}
{{- $status := "Absent" -}}
{{- range . }}{{ if eq .type "ComponentsManaged" }}{{ $status = .status }}{{ end }}{{ end -}}
{{- $status -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes .root and .name. Non-empty if that ConfigMap exists outside this release, which Helm would refuse. */}}
{{- define "components.isForeignConfigMap" -}}
{{- with lookup "v1" "ConfigMap" .root.Release.Namespace .name -}}
{{- if ne (dig "metadata" "annotations" "meta.helm.sh/release-name" "" .) $.root.Release.Name }}true{{ end -}}
{{- end -}}
{{- end -}}
