apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: gpu-driver-operator
  namespace: argocd
  # Without this, deleting the Application leaves everything running.
  finalizers: [resources-finalizer.argocd.argoproj.io]
spec:
  project: default
  destination:
    server: https://kubernetes.default.svc
    namespace: gpu-operator
  source:
    # Where you pushed the chart.
    repoURL: registry.example.com/gpu/charts
    chart: gpu-driver-operator
    targetRevision: 0.1.1
    helm:
      valuesObject:
        operator:
          repository: registry.example.com/gpu
        # Keeps the choice in Git, where a restore cannot lose it.
        deployComponents: true
        driver:
          version: "595.91.07"
          upgradePolicy:
            canary: {manual: true}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
    managedNamespaceMetadata:
      labels:
        pod-security.kubernetes.io/enforce: privileged
