apiVersion: v1
kind: ServiceAccount
metadata: {name: gpu-operator}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-operator
  labels: {{ include "stand-in.labels" . }}
spec:
  replicas: 1
  selector:
    matchLabels: {app: gpu-operator}
  template:
    metadata:
      labels: {app: gpu-operator}
    spec:
      serviceAccountName: gpu-operator
      tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      containers:
        - name: gpu-operator
          image: {{ .Values.operator.repository }}/{{ .Values.operator.image }}:{{ .Values.operator.version }}
---
# Every upgrade puts NVIDIA's CRDs back.
apiVersion: batch/v1
kind: Job
metadata:
  name: gpu-operator-upgrade-crd
  annotations: {helm.sh/hook: pre-upgrade, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}
spec:
  template:
    spec:
      restartPolicy: Never
      containers: [{name: upgrade-crd, image: gpu-operator, command: [/usr/bin/manage-crds]}]
