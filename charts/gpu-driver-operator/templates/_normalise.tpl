{{/*
NVIDIA's chart prints most values without quotes, so there "false" is a switch and "2" a number, and it skips any
empty value, of whichever type. This gives .Values the types that the templates expect. Every template starts with it.
*/}}
{{- define "values.normalise" -}}
{{- if not .normalised -}}
{{- $_ := set . "normalised" true -}}
{{- $sections := merge (include "values.chartOnly" . | fromYaml) (include "components.schemas" . | fromJson) (include "values.driverSchemas" . | fromJson) -}}
{{- include "values.coerce" (dict "value" .Values "schema" (dict "properties" $sections)) -}}
{{- end -}}
{{- end -}}

{{/* The types of the values that are no field of a resource. */}}
{{- define "values.chartOnly" -}}
operator:
  properties:
    replicas: {type: integer}
    use_ocp_driver_toolkit: &switch {type: boolean}
    upgradeCRD: *switch
    cleanupCRD: *switch
    keepSharedLabels: *switch
    observe: *switch
    imagePullSecrets: {type: array}
    logging: {properties: {develMode: *switch}}
    metrics:
      properties:
        serviceMonitor: {properties: {enabled: *switch, honorLabels: *switch}}
        prometheusRule: &optional {properties: {enabled: *switch}}
        dashboard: *optional
clusterPolicy: {properties: {deployCR: *switch}}
gpuCluster: {properties: {deployCR: *switch}}
deployComponents: *switch
keepResources: *switch
uninstall: {properties: {hook: *switch}}
driver: {properties: {nvidiaDriverCRD: {properties: {enabled: *switch, deployDefaultCR: *switch}}}}
resourceQuota: *optional
platform: {properties: {openshift: *switch}}
{{- end -}}

{{/* The schemas of the sections that describe drivers, under the names that the values give them. */}}
{{- define "values.driverSchemas" -}}
{{- $crd := .Files.Get "crds/clusterpolicies.yaml" | fromYaml -}}
{{- $sections := (first $crd.spec.versions).schema.openAPIV3Schema.properties.spec.properties -}}
{{- $policy := $sections.driver.properties.upgradePolicy.properties -}}
{{- $_ := set $policy "gpuPodDeletion" $policy.podDeletion -}}
{{- pick $sections "driver" "daemonsets" "gds" "gdrcopy" "vgpuManager" | toJson -}}
{{- end -}}

{{/* Converts, in place, the members of the map .value that .schema describes. */}}
{{- define "values.coerce" -}}
{{- range $key, $value := .value -}}
{{- with get $.schema.properties $key -}}
{{- $type := .type | default "" -}}
{{- $text := kindIs "string" $value | ternary (toString $value) "-" -}}
{{- if and .properties (kindIs "map" $value) -}}
{{- include "values.coerce" (dict "value" $value "schema" .) -}}
{{- else if and (eq $type "boolean") (regexMatch "^(?i:true|yes|on|false|no|off)$" $text) -}}
{{- $_ := set $.value $key (regexMatch "^(?i:true|yes|on)$" $text) -}}
{{- else if and (eq $type "integer") (regexMatch "^(0|[1-9][0-9]*)$" $text) -}}
{{- $_ := set $.value $key (int $text) -}}
{{- else if and (has (toJson $value) (list "\"\"" "[]" "{}")) (has $type (list "array" "object")) -}}
{{- $_ := set $.value $key (eq $type "array" | ternary list dict) -}}
{{- else if and (eq $text "") (has $type (list "boolean" "integer")) -}}
{{- $_ := unset $.value $key -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
