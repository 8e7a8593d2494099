{{/*
A hook Job that runs the operator's binary, with an account of its own.
Takes .root, .name, .events, .args, .clusterRules and optionally .namespaceRules and .jobSpec, as YAML text.
*/}}
{{- define "hook.job" -}}
{{- $annotations := dict "helm.sh/hook" .events "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- include "rbac.account" (set . "annotations" (toYaml $annotations)) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "operator.labels" .root | nindent 4 }}
  annotations:
    {{- toYaml $annotations | nindent 4 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 3
  {{- with .jobSpec }}
  {{- . | nindent 2 }}
  {{- end }}
  template:
    metadata:
      labels: {{- include "operator.labels" .root | nindent 8 }}
    spec:
      serviceAccountName: {{ .name }}
      # A failed pod stays, and so does its log.
      restartPolicy: Never
      {{- include "operator.podSettings" .root | nindent 6 }}
      containers:
        - name: {{ first .args }}
          command: [/usr/bin/gpu-driver-operator]
          args: {{ toJson .args }}
          {{- include "operator.containerSettings" .root | nindent 10 }}
          env:
            - {name: HELM_RELEASE, value: {{ quote .root.Release.Name }}}
            {{- include "operator.env" .root | nindent 12 }}
{{- end -}}
