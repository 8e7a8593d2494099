{{/*
Fails on a value that is meant for a resource which exists, and which this release does not make. Helm would report
success and change nothing. The resources can be seen only while Helm itself talks to the cluster.
*/}}
{{- define "ineffective.refuse" -}}
{{- $result := dict "paths" list -}}
{{- $defaults := .Files.Get "defaults.yaml" | fromYaml -}}
{{- $given := include "ineffective.given" . | fromJson -}}
{{- $outside := include "resources.outside" . | fromJsonArray -}}
{{- $driver := .Values.driver -}}

{{- $drivers := list -}}
{{- $stacks := list -}}
{{- range $outside -}}
{{- if eq .kind "NVIDIADriver" -}}
{{- $drivers = append $drivers (include "ineffective.asValues" (dict "driver" .spec "spec" .spec "status" .status) | fromJson) -}}
{{- else -}}
{{- $stacks = append $stacks .spec -}}
{{- if and .spec.driver (not .spec.driver.useNvidiaDriverCRD) -}}
{{- $drivers = append $drivers (include "ineffective.asValues" (dict "driver" .spec.driver "spec" .spec "status" .status) | fromJson) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- $ofDrivers := pick $given "driver" "gds" "gdrcopy" -}}
{{- /* A ClusterPolicy gives its upgrade policy to the NVIDIADrivers that have none, and its components read the other two. */ -}}
{{- if .Values.clusterPolicy.deployCR }}{{ $ofDrivers = dict "driver" (omit $given.driver "upgradePolicy") }}{{ end -}}
{{- if and $drivers $driver.enabled (not (include "resource.makesDriver" .)) -}}
{{- include "ineffective.compare" (dict "value" $ofDrivers "default" $defaults "live" $drivers "path" "" "result" $result) -}}
{{- end -}}
{{- if and $stacks (not .Values.clusterPolicy.deployCR) (not .Values.gpuCluster.deployCR) -}}
{{- $ofStack := omit $given "driver" "gds" "gdrcopy" -}}
{{- if include "resource.makesDriver" . }}{{ $_ := unset $ofStack "daemonsets" }}{{ end -}}
{{- include "ineffective.compare" (dict "value" $ofStack "default" $defaults "live" $stacks "path" "" "result" $result) -}}
{{- end -}}

{{- if and $result.paths (not .Values.operator.observe) -}}
{{- $names := list -}}
{{- range $outside }}{{ $names = append $names (printf "%s/%s" (lower .kind) .metadata.name) }}{{ end -}}
{{- fail (printf "these values would have no effect: %s. This release does not make %s. Remove the values and edit those resources, or, if NVIDIA's chart made them, give them to this release with `kubectl gpu-driver migrate --script | sh`" (join ", " $result.paths) (join ", " $names)) -}}
{{- end -}}
{{- end -}}

{{/* The values that go into resources, less those that a copy of NVIDIA's defaults or an earlier chart's brings along. */}}
{{- define "ineffective.given" -}}
{{- $values := (include "unused.split" . | fromJson).kept -}}
{{- $given := merge (pick $values "driver" "gds" "gdrcopy" "daemonsets" "vgpuManager" "sandboxWorkloads" "psa") (include "components.split" . | fromJson).kept -}}
{{- $_ := set $given "driver" (omit $given.driver "enabled" "nvidiaDriverCRD" "manager") -}}
{{- if eq (toString $given.driver.version) "595.91.07" | and (eq (toString ($given.gds).version) "2.29.4") -}}
{{- $_ := unset $given.driver "version" -}}
{{- end -}}
{{- range pick $given "gds" "gdrcopy" "vgpuManager" }}{{ if not .enabled }}{{ $_ := unset (unset . "version") "driverManager" }}{{ end }}{{ end -}}
{{- with $given.driver.upgradePolicy }}{{ if eq (toString .maxParallelUpgrades) "1" }}{{ $_ := unset . "maxParallelUpgrades" }}{{ end }}{{ end -}}
{{- with $given.migManager.config }}{{ $_ := unset . "default" }}{{ end -}}
{{- toJson $given -}}
{{- end -}}

{{/* Takes a live .driver, and the .spec and .status of its resource. Gives them the shape of the values. */}}
{{- define "ineffective.asValues" -}}
{{- $driver := deepCopy .driver -}}
{{- $_ := set $driver "version" ($driver.version | default ((.status).rollout).version | default "") -}}
{{- with $driver.upgradePolicy }}{{ $_ = set . "gpuPodDeletion" .podDeletion }}{{ end -}}
{{- with $driver.repoConfig }}{{ $_ = set . "configMapName" (.configMapName | default .name) }}{{ end -}}
{{- with $driver.licensingConfig }}{{ $_ = set . "configMapName" (.configMapName | default .name) }}{{ end -}}
{{- with $driver.virtualTopologyConfig }}{{ $_ = set $driver "virtualTopology" (dict "config" .name) }}{{ end -}}
{{- set (pick .spec "gds" "gdrcopy") "driver" $driver | toJson -}}
{{- end -}}

{{/* Adds to .result.paths each leaf of the map .value that is neither in .default nor in any of the list .live. */}}
{{- define "ineffective.compare" -}}
{{- range $key, $value := .value -}}
{{- $path := printf "%s.%s" $.path $key | trimPrefix "." -}}
{{- $live := list -}}
{{- range $.live }}{{ $live = append $live (get (kindIs "map" . | ternary . dict) $key) }}{{ end -}}
{{- if kindIs "map" $value -}}
{{- include "ineffective.compare" (dict "value" $value "default" (get $.default $key | default dict) "live" $live "path" $path "result" $.result) -}}
{{- else -}}
{{- /* Empty stands for unset. The operator gives a resource that leaves an image unset the one of the values. */ -}}
{{- $met := list "" "[]" (include "value.text" (get $.default $key)) -}}
{{- range $live }}{{ $met = append $met (include "value.text" .) }}{{ end -}}
{{- $fillsIn := and (has $key (list "repository" "image" "version")) (has "" $live) -}}
{{- if not (or $fillsIn (has (include "value.text" $value) $met)) -}}
{{- $_ := set $.result "paths" (append $.result.paths $path) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The resources in the cluster that are not this release's, as a JSON list. */}}
{{- define "resources.outside" -}}
{{- $found := list -}}
{{- $hasDriver := and (include "resource.makesDriver" .) .Values.driver.nvidiaDriverCRD.enabled -}}
{{- $isMade := dict "ClusterPolicy/cluster-policy" .Values.clusterPolicy.deployCR "GPUCluster/gpu-cluster" .Values.gpuCluster.deployCR "NVIDIADriver/default" $hasDriver -}}
{{- range $kind, $version := dict "ClusterPolicy" "nvidia.com/v1" "GPUCluster" "nvidia.com/v1alpha1" "NVIDIADriver" "nvidia.com/v1alpha1" -}}
{{- if $.Capabilities.APIVersions.Has (printf "%s/%s" $version $kind) -}}
{{- range (lookup $version $kind "" "").items -}}
{{- $annotations := .metadata.annotations | default dict -}}
{{- $title := printf "%s/%s" $kind .metadata.name -}}
{{- /* One that was kept when it left the release still has its name. */ -}}
{{- $hasLeft := and (hasKey $isMade $title) (not (get $isMade $title)) (hasKey $annotations "helm.sh/resource-policy") -}}
{{- if or $hasLeft (ne (get $annotations "meta.helm.sh/release-name") $.Release.Name) }}{{ $found = append $found . }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $found -}}
{{- end -}}
