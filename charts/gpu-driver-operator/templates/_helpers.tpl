{{/* Labels of everything that the chart creates, except the NVIDIADriver. */}}
{{- define "operator.labels" -}}
{{- $own := dict
  "app.kubernetes.io/name" (.Values.nameOverride | default .Chart.Name)
  "app.kubernetes.io/instance" .Release.Name
  "app.kubernetes.io/version" .Chart.AppVersion
  "app.kubernetes.io/managed-by" .Release.Service
  "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_") -}}
{{- $user := include "value.textMap" .Values.operator.labels | fromJson -}}
{{- /* Hook pods must not match the Deployment's selector. */ -}}
{{- merge $own (omit $user "app" "app.kubernetes.io/component") | toYaml -}}
{{- end -}}

{{- define "operator.selector" -}}
app: gpu-driver-operator
app.kubernetes.io/component: gpu-driver-operator
{{- end -}}

{{- define "operator.crdNames" -}}
[nvidiadrivers.nvidia.com, clusterpolicies.nvidia.com, gpuclusters.nvidia.com]
{{- end -}}

{{/* Non-empty when the values name NVIDIA's operator image, which does not hold our commands. */}}
{{- define "operator.namesForeignImage" -}}
{{- if and (eq (toString .Values.operator.repository) "nvcr.io/nvidia") (eq .Values.operator.image "gpu-operator") }}true{{ end -}}
{{- end -}}

{{- define "operator.image" -}}
{{- $image := .Values.operator -}}
{{- if include "operator.namesForeignImage" . }}{{ $image = dict "image" "gpu-driver-operator" }}{{ end -}}
{{- include "value.imagePath" (merge (pick $image "repository" "image" "version") (dict "version" .Chart.AppVersion)) -}}
{{- end -}}

{{- define "operator.managerImage" -}}
{{- $manager := pick (.Values.driver.manager | default dict) "repository" "image" "version" -}}
{{- if $manager.image -}}
{{- include "value.imagePath" $manager -}}
{{- else if or $manager.repository $manager.version -}}
{{- /* A values file written for NVIDIA's chart relies on that chart's defaults for the rest. */ -}}
{{- include "value.imagePath" (merge $manager (dict "repository" "nvcr.io/nvidia/cloud-native" "image" "k8s-driver-manager" "version" "v0.12.0")) -}}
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
