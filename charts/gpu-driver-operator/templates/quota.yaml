{{- include "values.normalise" . -}}
{{- /* With --reuse-values, a release from before this value lacks it. */}}
{{- if dig "enabled" true (.Values.resourceQuota | default dict) }}
{{- /*
GKE admits pods of the two critical priority classes outside kube-system only where a quota names the class.
This one sets no limit, so no pod is ever counted against it or refused by it.
*/}}
{{- $classes := list "system-node-critical" "system-cluster-critical" .Values.operator.priorityClassName .Values.daemonsets.priorityClassName }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu-driver-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "operator.labels" . | nindent 4 }}
  {{- if .Values.keepResources }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
spec:
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: {{ $classes | compact | uniq | toJson }}
{{- end }}
