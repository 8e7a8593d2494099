{{- include "values.normalise" . -}}
{{- $rule := (.Values.operator.metrics).prometheusRule }}
{{- if ($rule).enabled }}
{{- $driver := "{{ $labels.driver }}" }}
{{- $component := "{{ $labels.component }} of {{ $labels.resource }}" }}
{{- $reason := "{{ $labels.reason }}" }}
{{- $node := "{{ $labels.node }}" }}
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
          expr: max by (driver) (gpu_driver_nodes{state="upgrade-failed"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: GPU driver {{ $driver }} has nodes whose upgrade, install or maintenance has failed.
            description: Run `kubectl gpu-driver explain NODE` for the cause and what to do.
        - alert: GPUDriverNodesBlocked
          expr: max by (driver, reason) (gpu_driver_nodes_blocked) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Nodes of GPU driver {{ $driver }} cannot go on ({{ $reason }}).
            description: Run `kubectl gpu-driver status` to see which, and what is in their way.
        - alert: GPUDriverNodesHeld
          expr: max by (driver, reason) (gpu_driver_nodes_held) > 0
          for: 1d
          labels: {severity: info}
          annotations:
            summary: Nodes of GPU driver {{ $driver }} have waited a day for a decision ({{ $reason }}).
            description: Run `kubectl gpu-driver status` to see which, and how to let them go on.
        - alert: GPUDriverUpgradeStalled
          expr: >-
            sum by (driver) (gpu_driver_nodes{state!~"upgrade-(done|required|failed)"}) > 0
            and max by (driver) (changes(gpu_driver_nodes{state="upgrade-done"}[2h])) == 0
          for: 2h
          labels: {severity: warning}
          annotations:
            summary: Nodes of GPU driver {{ $driver }} are being upgraded, but none has finished for hours.
            description: Run `kubectl gpu-driver status` to see what they wait for.
        # Its own rollout explains why a driver is not ready, but not why a node outside an upgrade has no ready pod.
        - alert: GPUDriverNotReady
          expr: >-
            (max by (driver) (gpu_driver_ready) == 0
            unless sum by (driver) (gpu_driver_nodes{state!="upgrade-done"}) > 0)
            or max by (driver) (gpu_driver_nodes_waiting{reason="DriverNotReady"}) > 0
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: GPU driver {{ $driver }} is not ready, and no upgrade explains it.
            description: The Error condition in its status gives the reason.
        - alert: GPUComponentFailing
          expr: max by (resource, component) (gpu_driver_component_failing) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: GPU component {{ $component }} does not work on some nodes, and no driver explains it.
            description: Run `kubectl gpu-driver status` to see where, and `kubectl gpu-driver explain NODE` for why.
        - alert: GPUUnhealthy
          expr: max by (driver) (gpu_driver_nodes_unhealthy) > 0
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: Nodes of GPU driver {{ $driver }} have a sick GPU.
            description: Run `kubectl gpu-driver status` for the GPU, the cause and the remedy.
        # Prometheus remembers the count, so that it outlasts a restart of the operator and a change of driver.
        - alert: GPUNodeLostGPUs
          expr: >-
            max by (node, driver) (gpu_driver_node_gpus)
            < on (node) group_left () max by (node) (max_over_time(gpu_driver_node_gpus[1d]))
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Node {{ $node }} offers fewer GPUs than it did within the last day.
            description: Run `kubectl gpu-driver explain {{ $node }}`. A change of MIG or sharing settings does this too.
{{- end }}
