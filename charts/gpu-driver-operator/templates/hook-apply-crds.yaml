{{- include "values.normalise" . -}}
{{- define "applyCrds.clusterRules" -}}
# Server-side apply names the object that it creates, so even create can be limited by name.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: {{ include "operator.crdNames" . }}
  verbs: [get, list, watch, create, patch]
# The DRA driver's. They are left alone where someone else has made them.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [computedomains.resource.nvidia.com, computedomaincliques.resource.nvidia.com]
  verbs: [get, list, watch, create, patch]
{{- end -}}

{{- define "applyCrds.jobSpec" -}}
# Nothing else deletes a Job that kubectl has applied, and the next version could not be applied over it.
ttlSecondsAfterFinished: 3600
{{- end -}}

{{- if and .Values.operator.upgradeCRD (not .Values.operator.observe) }}
{{- include "hook.job" (dict
  "root" .
  "name" "gpu-driver-operator-apply-crds"
  "events" "pre-install,pre-upgrade"
  "args" (list "apply-crds")
  "jobSpec" (include "applyCrds.jobSpec" .)
  "clusterRules" (include "applyCrds.clusterRules" .)) }}
{{- end }}
