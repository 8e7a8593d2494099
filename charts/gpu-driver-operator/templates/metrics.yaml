{{- include "values.normalise" . -}}
apiVersion: v1
kind: Service
metadata:
  name: gpu-driver-operator
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "operator.labels" . | nindent 4 }}
    {{- include "operator.selector" . | nindent 4 }}
spec:
  selector: {{- include "operator.selector" . | nindent 4 }}
  ports:
    - {name: gpu-operator-metrics, port: 8080, targetPort: metrics, protocol: TCP}
{{- $monitor := (.Values.operator.metrics).serviceMonitor }}
{{- if ($monitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gpu-driver-operator
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (include "value.textMap" $monitor.additionalLabels | fromJson) (include "operator.labels" . | fromYaml) | toJson }}
spec:
  selector:
    matchLabels: {{- include "operator.selector" . | nindent 6 }}
  endpoints:
    - port: gpu-operator-metrics
      path: /metrics
      {{- with include "value.compact" (pick $monitor "interval" "scrapeTimeout" "honorLabels" "relabelings") | fromJson }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- end }}
{{- $dashboard := (.Values.operator.metrics).dashboard }}
{{- if ($dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-driver-operator-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (include "value.textMap" $dashboard.labels | fromJson) (include "operator.labels" . | fromYaml) | toJson }}
data:
  gpu-drivers.json: {{ .Files.Get "dashboards/gpu-drivers.json" | quote }}
{{- end }}
