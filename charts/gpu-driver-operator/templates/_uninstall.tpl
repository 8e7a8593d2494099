{{/* What happens when the release is removed. With --reuse-values, an older release lacks the section uninstall. */}}

{{- define "uninstall.gpuPods" -}}
{{- (.Values.uninstall).gpuPods | default "Refuse" -}}
{{- end -}}

{{/*
Non-empty if the pre-delete hook is rendered. Applied like any other object, it would stop the operator at once.
So by default it is there only if Helm itself talks to the cluster: in `helm template`, a lookup finds nothing.
*/}}
{{- define "uninstall.hasHook" -}}
{{- $asked := (.Values.uninstall).hook -}}
{{- if kindIs "bool" $asked -}}
{{- if $asked }}true{{ end -}}
{{- else if lookup "v1" "Namespace" "" "kube-system" -}}
true
{{- end -}}
{{- end -}}

{{/* The resources that go with the release, as a JSON list of kind/name. */}}
{{- define "uninstall.resources" -}}
{{- $resources := list -}}
{{- if not (include "resource.keep" . | fromJson) -}}
{{- $driver := .Values.driver -}}
{{- if and $driver.enabled $driver.nvidiaDriverCRD.enabled $driver.nvidiaDriverCRD.deployDefaultCR -}}
{{- $resources = append $resources "nvidiadriver/default" -}}
{{- end -}}
{{- if .Values.clusterPolicy.deployCR }}{{ $resources = append $resources "clusterpolicy/cluster-policy" }}{{ end -}}
{{- if .Values.gpuCluster.deployCR }}{{ $resources = append $resources "gpucluster/gpu-cluster" }}{{ end -}}
{{- end -}}
{{- range regexSplit "(?m)^---" (include (print .Template.BasePath "/extra-objects.yaml") .) -1 -}}
{{- $object := fromYaml . -}}
{{- $isKept := eq (toString (get (($object.metadata).annotations | default dict) "helm.sh/resource-policy")) "keep" -}}
{{- if and (has $object.kind (list "NVIDIADriver" "ClusterPolicy" "GPUCluster")) (not $isKept) -}}
{{- $resources = append $resources (printf "%s/%v" (lower $object.kind) ($object.metadata).name) -}}
{{- end -}}
{{- end -}}
{{- toJson $resources -}}
{{- end -}}
