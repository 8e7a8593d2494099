{{- include "values.normalise" . -}}
{{- $operator := .Values.operator }}
{{- $hasDriver := and .Values.driver.enabled .Values.driver.nvidiaDriverCRD.enabled .Values.driver.nvidiaDriverCRD.deployDefaultCR }}
{{- if and $operator.observe (or $hasDriver .Values.clusterPolicy.deployCR .Values.gpuCluster.deployCR) }}
{{- fail "operator.observe only watches the resources of another operator: set clusterPolicy.deployCR, gpuCluster.deployCR and driver.nvidiaDriverCRD.deployDefaultCR to false" }}
{{- end }}
{{- include "ineffective.refuse" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-driver-operator
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "operator.labels" . | nindent 4 }}
    {{- include "operator.selector" . | nindent 4 }}
spec:
  replicas: {{ int $operator.replicas }}
  selector:
    matchLabels: {{- include "operator.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "operator.labels" . | nindent 8 }}
        {{- include "operator.selector" . | nindent 8 }}
        nvidia.com/gpu-driver-upgrade-drain.skip: "true"
      {{- with $operator.annotations }}
      annotations: {{ include "value.textMap" . }}
      {{- end }}
    spec:
      serviceAccountName: gpu-driver-operator
      {{- include "operator.podSettings" . | nindent 6 }}
      {{- with $operator.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $operator.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if gt (int $operator.replicas) 1 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "operator.selector" . | nindent 14 }}
      {{- end }}
      containers:
        - name: gpu-driver-operator
          command: [/usr/bin/gpu-driver-operator]
          args:
            - {{ $operator.observe | default false | ternary "--observe" "--leader-elect" }}
            {{- if ($operator.logging).develMode }}
            - --zap-devel
            {{- else }}
            - --zap-log-level={{ ($operator.logging).level | default "info" }}
            - --zap-time-encoding={{ ($operator.logging).timeEncoding | default "epoch" }}
            {{- end }}
          {{- include "operator.containerSettings" . | nindent 10 }}
          env:
            {{- /* Server-side apply refuses a name that appears twice. */}}
            {{- $own := dict
              "DRIVER_MANAGER_IMAGE" (include "operator.managerImage" .)
              "DRIVER_MANAGER_PULL_SECRETS" (join "," ($operator.imagePullSecrets | default list))
              "VALIDATOR_IMAGE" (include "operator.image" .)
              "VALIDATOR_PULL_SECRETS" (join "," ($operator.imagePullSecrets | default list)) }}
            {{- /* For a resource that names no images. */}}
            {{- $components := (include "components.split" . | fromJson).kept }}
            {{- $modules := dict }}
            {{- range $name, $version := .Files.Get "default-versions.yaml" | fromYaml }}
            {{- $given := get $.Values $name | default dict }}
            {{- /* A version that goes into the chart's resource is left out here, where it would restart the operator. */}}
            {{- $version = include "resource.makesDriver" $ | empty | ternary ($given.version | default $version) $version }}
            {{- $_ := set $modules $name (set (pick $given "repository" "image") "version" $version) }}
            {{- end }}
            {{- range $name, $part := dict
              "DRIVER" $modules.driver "GDS" $modules.gds "GDRCOPY" $modules.gdrcopy "VGPU_MANAGER" .Values.vgpuManager
              "CONTAINER_TOOLKIT" $components.toolkit "DEVICE_PLUGIN" $components.devicePlugin "GFD" $components.gfd
              "DCGM" $components.dcgm "DCGM_EXPORTER" $components.dcgmExporter "MIG_MANAGER" $components.migManager
              "DRA_DRIVER" $components.draDriver "VFIO_MANAGER" $components.vfioManager "CC_MANAGER" $components.ccManager
              "VGPU_DEVICE_MANAGER" $components.vgpuDeviceManager "SANDBOX_DEVICE_PLUGIN" $components.sandboxDevicePlugin
              "KATA_SANDBOX_DEVICE_PLUGIN" $components.kataSandboxDevicePlugin }}
            {{- if and ($part).image (or ($part).version (regexMatch "[:@][^/]*$" (toString ($part).image))) }}
            {{- $_ := set $own (printf "DEFAULT_%s_IMAGE" $name) (include "value.imagePath" $part) }}
            {{- end }}
            {{- end }}
            {{- range $operator.env }}{{ $_ := unset $own .name }}{{ end }}
            {{- range $name, $value := $own }}
            {{- if $value }}
            - name: {{ $name }}
              value: {{ quote $value }}
            {{- end }}
            {{- end }}
            {{- include "operator.env" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080, protocol: TCP}
            - {name: probes, containerPort: 8081, protocol: TCP}
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            initialDelaySeconds: 15
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
{{- if gt (int $operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpu-driver-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "operator.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "operator.selector" . | nindent 6 }}
{{- end }}
