{{- $rule := (.Values.operator.metrics).prometheusRule }}
{{- if ($rule).enabled }}
{{- $driver := "{{ $labels.driver }}" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpu-driver-operator
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (include "value.textMap" $rule.additionalLabels | fromJson) (include "operator.labels" . | fromYaml) | toJson }}
spec:
  groups:
    - name: gpu-driver-operator
      rules:
        - alert: GPUDriverOperatorDown
          expr: absent(gpu_operator_gpu_nodes_total)
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: No GPU driver operator is reporting metrics.
            description: Running drivers are unaffected, but new nodes get none and upgrades stand still.
        - alert: GPUDriverRolloutHalted
          expr: max by (driver) (gpu_driver_rollout_halted) == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The rollout of GPU driver {{ $driver }} has halted.
            description: Run `kubectl gpu-driver status` to see which nodes failed and why.
        - alert: GPUDriverUpgradeFailed
          expr: max(gpu_operator_nodes_upgrades_failed) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A GPU driver has failed to upgrade, or to install, on some nodes.
            description: Run `kubectl gpu-driver explain NODE` for the cause and what to do.
        - alert: GPUDriverUpgradeStalled
          expr: >-
            max(gpu_operator_nodes_upgrades_in_progress) > 0
            and max(changes(gpu_operator_nodes_upgrades_done[2h])) == 0
          for: 2h
          labels: {severity: warning}
          annotations:
            summary: Nodes are being upgraded, but none has finished for hours.
            description: Run `kubectl gpu-driver status` to see what they wait for.
        - alert: GPUDriverNotReady
          expr: >-
            max by (driver) (gpu_driver_ready) == 0
            unless on () max(gpu_operator_nodes_upgrades_in_progress + gpu_operator_nodes_upgrades_pending) > 0
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: GPU driver {{ $driver }} is not ready, and no upgrade explains it.
            description: The Error condition in its status gives the reason.
{{- end }}
