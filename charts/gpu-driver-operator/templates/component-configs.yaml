{{- include "values.normalise" . -}}
{{- range $name, $data := (include "components.split" . | fromJson).configMaps }}
{{- if include "components.isForeignConfigMap" (dict "root" $ "name" $name) }}
{{- if ne (toJson $data) (toJson (lookup "v1" "ConfigMap" $.Release.Namespace $name).data) }}
{{- fail (printf "config.data would have no effect: the ConfigMap %s exists outside this release, with other contents. Edit it and set config.create=false, or give config.name another name" $name) }}
{{- end }}
{{- else }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "operator.labels" $ | nindent 4 }}
  {{- if $.Values.keepResources }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
