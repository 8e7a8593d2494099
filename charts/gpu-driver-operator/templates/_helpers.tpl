{{/* Labels of everything that the chart creates, except the NVIDIADriver. */}}
{{- define "operator.labels" -}}
{{- $own := dict
  "app.kubernetes.io/name" (include "operator.name" .)
  "app.kubernetes.io/instance" .Release.Name
  "app.kubernetes.io/version" .Chart.AppVersion
  "app.kubernetes.io/managed-by" .Release.Service
  "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_") -}}
{{- $user := include "value.textMap" .Values.operator.labels | fromJson -}}
{{- /* Hook pods must not match the Deployment's selector. */ -}}
{{- merge $own (omit $user "app" "app.kubernetes.io/component") | toYaml -}}
{{- end -}}

{{- define "operator.name" -}}
{{- .Values.nameOverride | default .Chart.Name -}}
{{- end -}}

{{- define "operator.selector" -}}
app: gpu-driver-operator
app.kubernetes.io/component: gpu-driver-operator
{{- end -}}

{{- define "operator.crdNames" -}}
[nvidiadrivers.nvidia.com, clusterpolicies.nvidia.com, gpuclusters.nvidia.com]
{{- end -}}

{{/*
The operator's repository, image and version, as JSON. Whatever names NVIDIA's operator is left out: a values file for
NVIDIA's chart has that, and no such image holds this project's programs.
*/}}
{{- define "operator.imageParts" -}}
{{- $parts := include "value.compact" (pick .Values.operator "repository" "image" "version") | fromJson -}}
{{- $isTheirs := eq (base (toString $parts.image)) "gpu-operator" -}}
{{- $version := include "value.text" $parts.version -}}
{{- /* Their versions start with the year, or with v1 before 2022. */ -}}
{{- $theirVersions := $isTheirs | ternary "^(v(1|2[0-9])[.]|main-latest|sha256:)" "^(v2[0-9][.]|main-latest)" -}}
{{- if regexMatch $theirVersions $version }}{{ $_ := unset $parts "version" }}{{ end -}}
{{- if $isTheirs }}{{ $_ := unset $parts "image" }}{{ end -}}
{{- if regexMatch "^nvcr\\.io/nvidia(/|$)" (toString $parts.repository) }}{{ $_ := unset $parts "repository" }}{{ end -}}
{{- toJson $parts -}}
{{- end -}}

{{- define "operator.image" -}}
{{- $defaults := dict "image" "gpu-driver-operator" "version" .Chart.AppVersion -}}
{{- include "value.imagePath" (merge (include "operator.imageParts" . | fromJson) $defaults) -}}
{{- end -}}

{{/* Another image is used only if the values name its version: a guessed one may not be in the user's mirror. */}}
{{- define "operator.managerImage" -}}
{{- $manager := include "value.compact" (pick (.Values.driver.manager | default dict) "repository" "image" "version") | fromJson -}}
{{- $isNvidias := eq ($manager.image | default "k8s-driver-manager") "k8s-driver-manager" -}}
{{- if not $isNvidias -}}
{{- include "value.imagePath" $manager -}}
{{- else if $manager.version -}}
{{- include "value.imagePath" (merge $manager (dict "repository" "nvcr.io/nvidia/cloud-native" "image" "k8s-driver-manager")) -}}
{{- else -}}
{{- include "operator.image" . -}}
{{- end -}}
{{- end -}}

{{/* The part of the pod spec that the operator and the hooks share. */}}
{{- define "operator.podSettings" -}}
securityContext:
  runAsNonRoot: true
  {{- if not .Values.platform.openshift }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
  seccompProfile:
    type: RuntimeDefault
{{- with .Values.operator.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.operator.nodeSelector }}
nodeSelector: {{ include "value.textMap" . }}
{{- end }}
{{- with .Values.operator.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* The part of the container that the operator and the hooks share. */}}
{{- define "operator.containerSettings" -}}
image: {{ include "operator.image" . | quote }}
imagePullPolicy: {{ .Values.operator.imagePullPolicy | default "IfNotPresent" }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- with .Values.operator.resources }}
resources: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* The variables that say where a container runs, followed by the user's. */}}
{{- define "operator.env" -}}
- name: OPERATOR_NAMESPACE
  valueFrom:
    fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}
- name: POD_NAME
  valueFrom:
    fieldRef: {apiVersion: v1, fieldPath: metadata.name}
{{- with .Values.operator.env }}
{{ include "value.env" . | fromJsonArray | toYaml }}
{{- end }}
{{- end -}}
