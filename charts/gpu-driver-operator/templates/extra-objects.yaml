{{- include "values.normalise" . -}}
{{- range .Values.extraObjects }}
{{- /* They may call the helpers of NVIDIA's chart. Defining those names would replace its own, in a chart that has both. */}}
{{- $text := kindIs "string" . | ternary . (toYaml .) }}
{{- $text = regexReplaceAll `"gpu-operator\.(labels|matchLabels)"` $text `"operator.labels"` }}
{{- $text = regexReplaceAll `"gpu-operator\.(name|fullname)"` $text `"operator.name"` }}
---
{{ tpl $text $ }}
{{- end }}
