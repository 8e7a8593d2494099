{{- include "values.normalise" . -}}
{{- define "operator.clusterRules" -}}
- apiGroups: [nvidia.com]
  resources: [nvidiadrivers, clusterpolicies, gpuclusters]
  verbs: [get, list, watch, patch]
- apiGroups: [nvidia.com]
  resources: [nvidiadrivers/status, clusterpolicies/status, gpuclusters/status]
  verbs: [patch]
- apiGroups: [nvidia.com]
  resources: [nvidiadrivers/finalizers, clusterpolicies/finalizers, gpuclusters/finalizers]
  verbs: [update]
# The operator never updates a node, but must hold what it grants to driver pods.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch, patch, update]
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [pods/eviction, events]
  verbs: [create]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [{{ quote .Release.Namespace }}]
  verbs: [get, list, watch, patch]
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [get, list, watch]
{{- with .Values.operator.kuredDaemonSets }}
# kured's lock is an annotation on its DaemonSet.
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: {{ toJson . }}
  verbs: [patch]
{{- end }}
- apiGroups: [maintenance.nvidia.com]
  resources: [nodemaintenances]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
# Whether an eviction would fail a Job.
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get, list, watch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: {{ include "operator.crdNames" . }}
  verbs: [get, list, watch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [servicemonitors.monitoring.coreos.com, nodemaintenances.maintenance.nvidia.com]
  verbs: [list, watch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles, clusterrolebindings]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [config.openshift.io]
  resources: [clusterversions, proxies]
  verbs: [get, list, watch]
- apiGroups: [image.openshift.io]
  resources: [imagestreams]
  verbs: [get, list, watch]
- apiGroups: [security.openshift.io]
  resources: [securitycontextconstraints]
  verbs: [list, watch, create, patch, delete, use]
# The components' objects. Server-side apply names the object that it creates, so even create can be limited by name.
- apiGroups: [node.k8s.io]
  resources: [runtimeclasses]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  resourceNames:
    - gpu.nvidia.com
    - mig.nvidia.com
    - vfio.gpu.nvidia.com
    - validation.gpu.nvidia.com
    - compute-domain-daemon.nvidia.com
    - compute-domain-default-channel.nvidia.com
  verbs: [create, patch, delete]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  verbs: [list, watch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames:
    - nvidia-driver-own-node
    - nvidia-driver-own-node-evictions
    - nvidia-operator-validator-own-node
    - nvidia-gpu-feature-discovery-own-node
    - nvidia-mig-manager-own-node
    - nvidia-vfio-manager-own-node
    - nvidia-vfio-manager-own-node-evictions
    - nvidia-vgpu-device-manager-own-node
    - nvidia-cc-manager-own-node
    - nvidia-sandbox-device-plugin-own-node
    - nvidia-kata-sandbox-device-plugin-own-node
    - nvidia-dra-driver-kubeletplugin-own-node
    - nvidia-dra-validator-own-node
    - compute-domain-daemon-service-account-own-node
  verbs: [create, patch, delete]
# An earlier release wrote this one.
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames: [resourceslices-policy-nvidia-dra-driver]
  verbs: [delete]
# The operator reads ResourceSlices. It holds the rest only to grant it to the DRA driver.
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, resourceclaimtemplates]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [resource.nvidia.com]
  resources: [computedomains]
  verbs: [get, list, watch, update]
- apiGroups: [resource.nvidia.com]
  resources: [computedomains/status]
  verbs: [update]
- apiGroups: [resource.nvidia.com]
  resources: [computedomaincliques]
  verbs: [get, list, watch, create, update, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
{{- end -}}

{{- define "operator.namespaceRules" -}}
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [create, update, patch, delete]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods]
  verbs: [create, delete]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, list, watch, create, update, patch]
# Changing an object's owners, too, takes the right to delete it.
- apiGroups: [""]
  resources: [configmaps]
  resourceNames:
    - nvidia-driver-startup-probe
    - gpu-operator-trusted-ca
    - default-gpu-clients
    - default-mig-parted-config
    - default-vgpu-devices-config
    - nvidia-container-toolkit-entrypoint
    - nvidia-device-plugin-entrypoint
    - nvidia-mig-manager-entrypoint
  verbs: [delete]
- apiGroups: [""]
  resources: [secrets]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [serviceaccounts]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [list, watch, create, patch, delete]
# Its own lease, and that of the compute domains' controller.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, update]
{{- range $resource, $group := dict "services" "" "servicemonitors" "monitoring.coreos.com" }}
- apiGroups: [{{ quote $group }}]
  resources: [{{ $resource }}]
  verbs: [list, watch]
- apiGroups: [{{ quote $group }}]
  resources: [{{ $resource }}]
  resourceNames: [nvidia-dcgm, nvidia-dcgm-dra, nvidia-dcgm-exporter, nvidia-dcgm-exporter-dra, nvidia-node-status-exporter]
  verbs: [create, patch, delete]
{{- end }}
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [patch]
# Only to grant it to GPU Feature Discovery.
- apiGroups: [nfd.k8s-sigs.io]
  resources: [nodefeatures]
  verbs: [get, list, watch, create, update]
{{- end -}}

{{- $filter := .Values.operator.observe | default false | ternary "rbac.readOnly" "rbac.whole" }}
{{- include "rbac.account" (dict
  "root" .
  "name" "gpu-driver-operator"
  "clusterRules" (include "operator.clusterRules" . | include $filter)
  "namespaceRules" (include "operator.namespaceRules" . | include $filter)) }}
