{{/*
A ServiceAccount with its roles and their bindings, all called .name.
Takes .root, .name, .clusterRules, and optionally .namespaceRules and .annotations, each as YAML text.
*/}}
{{- define "rbac.account" -}}
{{- $namespace := .root.Release.Namespace }}
{{- $metadata := dict "name" .name "labels" (include "operator.labels" .root | fromYaml) }}
{{- with .annotations }}{{ $_ := set $metadata "annotations" (fromYaml .) }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- toYaml $metadata | nindent 2 }}
  namespace: {{ $namespace }}
{{- range $kind, $rules := dict "ClusterRole" .clusterRules "Role" .namespaceRules }}
{{- if $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
rules: {{- $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $metadata.name }}
subjects:
  - kind: ServiceAccount
    name: {{ $metadata.name }}
    namespace: {{ $namespace }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Each of these two takes rules as YAML text, and gives them back: whole, or with only the verbs that read. */}}
{{- define "rbac.whole" }}{{ . }}{{ end -}}

{{- define "rbac.readOnly" -}}
{{- $rules := list -}}
{{- range $rule := fromYamlArray . -}}
{{- if has "watch" $rule.verbs }}{{ $rules = append $rules (set $rule "verbs" (list "get" "list" "watch")) }}{{ end -}}
{{- end -}}
{{- toYaml $rules -}}
{{- end -}}
