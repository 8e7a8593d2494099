{{- range $name, $data := (include "components.split" . | fromJson).configMaps }}
{{- if not (include "components.isForeignConfigMap" (dict "root" $ "name" $name)) }}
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
