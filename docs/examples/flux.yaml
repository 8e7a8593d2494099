apiVersion: v1
kind: Namespace
metadata:
  name: gpu-operator
  labels:
    pod-security.kubernetes.io/enforce: privileged
  annotations:
    # The driver pods are in it, and would go with it, undrained.
    kustomize.toolkit.fluxcd.io/prune: disabled
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata:
  name: gpu-driver-operator
  namespace: gpu-operator
spec:
  interval: 1h
  # Where you pushed the chart.
  url: oci://registry.example.com/gpu/charts/gpu-driver-operator
  ref: {tag: 0.1.1}
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: gpu-driver-operator
  namespace: gpu-operator
spec:
  interval: 10m
  chartRef: {kind: OCIRepository, name: gpu-driver-operator}
  # A rollout may take days, so Helm does not wait for it. The chart's hook keeps the CRDs up to date.
  install: {disableWait: true, crds: Create}
  upgrade: {disableWait: true, crds: Skip}
  rollback: {disableWait: true}
  driftDetection: {mode: enabled}
  values:
    operator:
      repository: registry.example.com/gpu
    # Keeps the choice in Git, where a restore cannot lose it.
    deployComponents: true
    driver:
      version: "595.91.07"
      upgradePolicy:
        canary: {manual: true}
