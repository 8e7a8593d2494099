{{- include "values.normalise" . -}}
{{- define "cleanup.clusterRules" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, patch]
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
- apiGroups: [nvidia.com]
  resources: [nvidiadrivers, clusterpolicies, gpuclusters]
  verbs: [get, list, patch{{ if eq (include "uninstall.gpuPods" .) "Drain" }}, watch, delete{{ end }}]
- apiGroups: [nvidia.com]
  resources: [nvidiadrivers/finalizers, clusterpolicies/finalizers, gpuclusters/finalizers]
  verbs: [update]
# To leave alone the nodes whose driver another operator runs.
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [list]
# To see whether a pod still needs a driver or the DRA plugin.
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [list]
# For the drivers' anchors, whose names are not known beforehand.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  verbs: [list, delete]
{{- if .Values.operator.cleanupCRD }}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: {{ include "operator.crdNames" . }}
  verbs: [get, delete]
{{- end }}
{{- end -}}

{{- define "cleanup.namespaceRules" -}}
- apiGroups: [apps]
  resources: [deployments/scale]
  resourceNames: [gpu-driver-operator]
  verbs: [get, patch]
# Pods empty the nodes' build caches.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, create, deletecollection]
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [get, list, watch, update]
# After a refusal, to mark Helm's record as deployed again. Its name has a revision that is not known beforehand.
- apiGroups: [""]
  resources: [secrets]
  verbs: [list, update]
{{- end -}}

{{- define "cleanup.jobSpec" -}}
# The exit status of a refusal, which another try would only repeat.
podFailurePolicy:
  rules:
    - action: FailJob
      onExitCodes: {operator: In, values: [3]}
{{- end -}}

{{- if and (include "uninstall.hasHook" .) (not .Values.operator.observe) }}
{{- $args := list "cleanup" "--stop-deployment=gpu-driver-operator" (printf "--image=%s" (include "operator.image" .)) }}
{{- range .Values.operator.imagePullSecrets }}{{ $args = append $args (printf "--pull-secret=%v" .) }}{{ end }}
{{- /* Components that stay would lose their pods without the labels. */}}
{{- if or .Values.operator.keepSharedLabels .Values.keepResources }}{{ $args = append $args "--keep-shared-labels" }}{{ end }}
{{- if .Values.operator.cleanupCRD }}{{ $args = append $args "--delete-crds" }}{{ end }}
{{- $resources := include "uninstall.resources" . | fromJsonArray }}
{{- if or $resources .Values.operator.cleanupCRD }}
{{- $args = append $args (printf "--gpu-pods=%s" (include "uninstall.gpuPods" . | lower)) }}
{{- range $resources }}{{ $args = append $args (printf "--resource=%s" .) }}{{ end }}
{{- end }}
{{- include "hook.job" (dict
  "root" .
  "name" "gpu-driver-operator-cleanup"
  "events" "pre-delete"
  "args" $args
  "jobSpec" (include "cleanup.jobSpec" .)
  "clusterRules" (include "cleanup.clusterRules" .)
  "namespaceRules" (include "cleanup.namespaceRules" .)) }}
{{- end }}
