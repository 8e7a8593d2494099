{{- define "stand-in.labels" -}}
{"helm.sh/chart": "{{ .Chart.Name }}-{{ .Chart.Version }}", "app.kubernetes.io/managed-by": "Helm"}
{{- end -}}
