{{/* Parts of the ClusterPolicy, GPUCluster and NVIDIADriver. Those that give a map print JSON. */}}

{{/* The annotation of a resource that is to outlive the release. */}}
{{- define "resource.keep" -}}
{{- if and .Values.keepResources .Values.operator.cleanupCRD -}}
{{- fail "keepResources and operator.cleanupCRD contradict each other: deleting a CRD deletes its resources" -}}
{{- end -}}
{{- /* Once the hook has deleted the CRDs, Helm would fail to find these kinds. */ -}}
{{- if or .Values.keepResources .Values.operator.cleanupCRD }}{"helm.sh/resource-policy": "keep"}{{ else }}{}{{ end -}}
{{- end -}}

{{/*
The annotations that say how a resource is removed. Argo CD deletes the later wave first, so the operator is still
there to drain the nodes. It cannot refuse while GPU pods run, and asks a person instead.
*/}}
{{- define "resource.removal" -}}
{{- $annotations := include "resource.keep" . | fromJson -}}
{{- if $annotations -}}
{{- $_ := set $annotations "argocd.argoproj.io/sync-options" "Delete=false" -}}
{{- else if eq (include "uninstall.gpuPods" .) "Refuse" -}}
{{- $_ := set $annotations "argocd.argoproj.io/sync-options" "Delete=confirm" -}}
{{- end -}}
{{- set $annotations "argocd.argoproj.io/sync-wave" "1" | toJson -}}
{{- end -}}

{{/* The annotations of a ClusterPolicy or GPUCluster. */}}
{{- define "resource.annotations" -}}
{{- $annotations := include "resource.removal" . | fromJson -}}
{{- if kindIs "bool" .Values.deployComponents -}}
{{- $_ := set $annotations "nvidia.com/gpu-driver.deploy-components" (toString .Values.deployComponents) -}}
{{- end -}}
{{- toJson $annotations -}}
{{- end -}}

{{/* Non-empty if the release makes a resource that describes a driver. */}}
{{- define "resource.makesDriver" -}}
{{- $options := .Values.driver.nvidiaDriverCRD -}}
{{- if and .Values.driver.enabled ($options.enabled | default false | ternary $options.deployDefaultCR .Values.clusterPolicy.deployCR) }}true{{ end -}}
{{- end -}}

{{/* The fields that the driver, its sidecars and the vGPU manager have in common. */}}
{{- define "resource.container" -}}
{{- $spec := pick . "repository" "image" "imagePullPolicy" "imagePullSecrets" "args" -}}
{{- /* 550.144 is as it was written, but 550.12 may have been 550.120. */ -}}
{{- if and (kindIs "float64" .version) (regexMatch "[.]([0-9]|[12][0-9])$" (toJson .version)) -}}
{{- fail (printf "put the version of the image %v in quotes: as a number it reads %v, which may have lost a zero" .image .version) -}}
{{- end -}}
{{- $_ := set $spec "version" (include "value.text" .version) -}}
{{- $_ = set $spec "env" (include "value.env" .env | fromJsonArray) -}}
{{- include "value.compact" $spec -}}
{{- end -}}

{{- define "resource.sidecar" -}}
{{- set (include "resource.container" . | fromJson) "enabled" (.enabled | default false) | toJson -}}
{{- end -}}

{{/* Never the image: in the resource, a change of it would reinstall every driver. */}}
{{- define "resource.manager" -}}
{{- include "resource.container" (pick (. | default dict) "imagePullPolicy" "imagePullSecrets" "env") -}}
{{- end -}}

{{- define "resource.upgradePolicy" -}}
{{- $policy := deepCopy (. | default dict) -}}
{{- $deletion := $policy.gpuPodDeletion | default dict -}}
{{- range $key, $value := $policy.podDeletion }}{{ $_ := set $deletion $key $value }}{{ end -}}
{{- $policy = set (omit $policy "gpuPodDeletion") "podDeletion" $deletion -}}
{{- range $key, $value := $policy -}}
{{- /* An empty together.key turns groups off. */ -}}
{{- if and (kindIs "map" $value) (ne $key "together") }}{{ $_ := set $policy $key (include "value.compact" $value | fromJson) }}{{ end -}}
{{- end -}}
{{- /* NVIDIA's chart writes it without quotes, so there "2" is a number. */ -}}
{{- if regexMatch "^[0-9]+$" (toString $policy.maxUnavailable) }}{{ $_ := set $policy "maxUnavailable" (int $policy.maxUnavailable) }}{{ end -}}
{{- /* An empty section turns repair on, and would be left out. */ -}}
{{- if kindIs "map" $policy.repair }}{{ $_ := set $policy.repair "enabled" (dig "enabled" true $policy.repair) }}{{ end -}}
{{- /* Null means what it does in NVIDIA's chart, not the CRD's default. */ -}}
{{- $_ := set $policy "autoUpgrade" ($policy.autoUpgrade | default false) -}}
{{- include "value.compact" $policy -}}
{{- end -}}

{{/* The driver's fields that have the same shape in a ClusterPolicy and an NVIDIADriver. */}}
{{- define "resource.driver" -}}
{{- $spec := include "resource.container" . | fromJson -}}
{{- range $key, $value := pick . "kernelModuleType" "usePrecompiled" "osTag" "startupTaint" "startupProbe" "livenessProbe" "readinessProbe" "rdma" "resources" "hostNetwork" "secretEnv" -}}
{{- $_ := set $spec $key $value -}}
{{- end -}}
{{- $_ := set $spec "manager" (include "resource.manager" .manager | fromJson) -}}
{{- $_ = set $spec "upgradePolicy" (include "resource.upgradePolicy" .upgradePolicy | fromJson) -}}
{{- /* Off, it is left out, so that NVIDIA's CRD can still hold the resource. */ -}}
{{- if or (.buildCache).enabled (.buildCache).share }}{{ $_ = set $spec "buildCache" .buildCache }}{{ end -}}
{{- with (.certConfig).name }}{{ $_ = set $spec "certConfig" (dict "name" .) }}{{ end -}}
{{- with (.kernelModuleConfig).name }}{{ $_ = set $spec "kernelModuleConfig" (dict "name" .) }}{{ end -}}
{{- include "value.compact" $spec -}}
{{- end -}}

{{/* Takes the values and the name that the kind gives to the ConfigMap field. Empty without a source. */}}
{{- define "resource.licensing" -}}
{{- $values := .values | default dict -}}
{{- $spec := pick $values "nlsEnabled" -}}
{{- if $values.secretName -}}
{{- set $spec "secretName" $values.secretName | toJson -}}
{{- else if $values.configMapName -}}
{{- set $spec .configMapField $values.configMapName | toJson -}}
{{- end -}}
{{- end -}}

{{/* The pod metadata and scheduling under daemonsets. */}}
{{- define "resource.pods" -}}
{{- $spec := pick . "priorityClassName" "tolerations" "podSecurityContext" -}}
{{- $_ := set $spec "labels" (include "value.textMap" .labels | fromJson) -}}
{{- $_ = set $spec "annotations" (include "value.textMap" .annotations | fromJson) -}}
{{- include "value.compact" $spec -}}
{{- end -}}

{{/* The section daemonsets of a ClusterPolicy or GPUCluster. It has no chart version among its labels. */}}
{{- define "resource.daemonsets" -}}
{{- $spec := include "resource.pods" . | fromJson -}}
{{- with .updateStrategy }}{{ $_ := set $spec "updateStrategy" . }}{{ end -}}
{{- with .rollingUpdate }}{{ $_ := set $spec "rollingUpdate" (include "value.textMap" . | fromJson) }}{{ end -}}
{{- toJson $spec -}}
{{- end -}}
