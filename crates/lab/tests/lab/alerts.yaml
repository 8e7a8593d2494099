# Cases for `promtool test rules`. The test puts the chart's rules beside this file.
rule_files: [rules.json]
evaluation_interval: 5m
tests:
  - name: a standby does not count as down, and no operator at all does
    interval: 5m
    input_series:
      - {series: gpu_operator_gpu_nodes_total, values: 0x4 stale}
    alert_rule_test:
      - {alertname: GPUDriverOperatorDown, eval_time: 20m}
      - alertname: GPUDriverOperatorDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No GPU driver operator is reporting metrics.
              description: Running drivers are unaffected, but new nodes get none and upgrades stand still.

  - name: a halt and a failure name their driver
    interval: 5m
    input_series:
      - {series: 'gpu_driver_rollout_halted{driver="bad"}', values: 1x6}
      - {series: 'gpu_driver_rollout_halted{driver="good"}', values: 0x6}
      - {series: 'gpu_driver_nodes{driver="bad", state="upgrade-failed"}', values: 1x6}
      - {series: 'gpu_driver_nodes{driver="good", state="upgrade-failed"}', values: 0x6}
      - {series: 'gpu_driver_nodes{driver="good", state="upgrade-done"}', values: 9x6}
    alert_rule_test:
      - {alertname: GPUDriverUpgradeFailed, eval_time: 10m}
      - alertname: GPUDriverRolloutHalted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, driver: bad}
            exp_annotations:
              summary: The rollout of GPU driver bad has halted.
              description: Run `kubectl gpu-driver status` to see which nodes failed and why.
      - alertname: GPUDriverUpgradeFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, driver: bad}
            exp_annotations:
              summary: GPU driver bad has nodes whose upgrade, install or maintenance has failed.
              description: Run `kubectl gpu-driver explain NODE` for the cause and what to do.

  - name: an obstacle is reported soon, a decision after a day, and neither once it has passed
    interval: 5m
    input_series:
      - {series: 'gpu_driver_nodes_blocked{driver="stuck", reason="JobWouldFail"}', values: 2x300}
      - {series: 'gpu_driver_nodes_blocked{driver="brief", reason="NodeClaimed"}', values: 1 1 stale}
      - {series: 'gpu_driver_nodes_held{driver="paused", reason="Paused"}', values: 5x300}
    alert_rule_test:
      - {alertname: GPUDriverNodesBlocked, eval_time: 10m}
      - alertname: GPUDriverNodesBlocked
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, driver: stuck, reason: JobWouldFail}
            exp_annotations:
              summary: Nodes of GPU driver stuck cannot go on (JobWouldFail).
              description: Run `kubectl gpu-driver status` to see which, and what is in their way.
      - {alertname: GPUDriverNodesHeld, eval_time: 23h}
      - alertname: GPUDriverNodesHeld
        eval_time: 24h10m
        exp_alerts:
          - exp_labels: {severity: info, driver: paused, reason: Paused}
            exp_annotations:
              summary: Nodes of GPU driver paused have waited a day for a decision (Paused).
              description: Run `kubectl gpu-driver status` to see which, and how to let them go on.

  - name: one driver's progress does not hide that another is stuck, and a pause is not a stall
    interval: 5m
    input_series:
      - {series: 'gpu_driver_nodes{driver="moving", state="upgrade-done"}', values: 0+1x30}
      - {series: 'gpu_driver_nodes{driver="moving", state="pod-deletion-required"}', values: 1x30}
      - {series: 'gpu_driver_nodes{driver="stuck", state="upgrade-done"}', values: 3x30}
      - {series: 'gpu_driver_nodes{driver="stuck", state="wait-for-jobs-required"}', values: 1x30}
      - {series: 'gpu_driver_nodes{driver="paused", state="upgrade-done"}', values: 3x30}
      - {series: 'gpu_driver_nodes{driver="paused", state="upgrade-required"}', values: 5x30}
    alert_rule_test:
      - {alertname: GPUDriverUpgradeStalled, eval_time: 1h}
      - alertname: GPUDriverUpgradeStalled
        eval_time: 2h15m
        exp_alerts:
          - exp_labels: {severity: warning, driver: stuck}
            exp_annotations:
              summary: Nodes of GPU driver stuck are being upgraded, but none has finished for hours.
              description: Run `kubectl gpu-driver status` to see what they wait for.

  - name: a rollout hides neither another driver's outage nor its own
    interval: 5m
    input_series:
      - {series: 'gpu_driver_ready{driver="rolling"}', values: 0x15}
      - {series: 'gpu_driver_nodes{driver="rolling", state="upgrade-required"}', values: 5x15}
      - {series: 'gpu_driver_ready{driver="down"}', values: 0x15}
      - {series: 'gpu_driver_nodes{driver="down", state="upgrade-required"}', values: 0x15}
      - {series: 'gpu_driver_nodes{driver="down", state="upgrade-done"}', values: 5x15}
      - {series: 'gpu_driver_ready{driver="both"}', values: 0x15}
      - {series: 'gpu_driver_nodes{driver="both", state="upgrade-required"}', values: 5x15}
      - {series: 'gpu_driver_nodes_waiting{driver="both", reason="DriverNotReady"}', values: 1x15}
    alert_rule_test:
      - {alertname: GPUDriverNotReady, eval_time: 30m}
      - alertname: GPUDriverNotReady
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, driver: down}
            exp_annotations:
              summary: GPU driver down is not ready, and no upgrade explains it.
              description: The Error condition in its status gives the reason.
          - exp_labels: {severity: warning, driver: both}
            exp_annotations:
              summary: GPU driver both is not ready, and no upgrade explains it.
              description: The Error condition in its status gives the reason.

  - name: a component that fails is named, and one that only starts is not
    interval: 5m
    input_series:
      - {series: 'gpu_driver_component_failing{resource="clusterpolicy/a", component="toolkit"}', values: 1 1 0x4}
      - {series: 'gpu_driver_component_failing{resource="clusterpolicy/a", component="devicePlugin"}', values: 1x6}
    alert_rule_test:
      - alertname: GPUComponentFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, resource: clusterpolicy/a, component: devicePlugin}
            exp_annotations:
              summary: GPU component devicePlugin of clusterpolicy/a does not work on some nodes, and no driver explains it.
              description: Run `kubectl gpu-driver status` to see where, and `kubectl gpu-driver explain NODE` for why.

  - name: a lost GPU is found across a restart of the operator, and an upgrade or a new node is no loss
    interval: 5m
    input_series:
      - {series: 'gpu_driver_node_gpus{node="lost", driver="a", pod="first"}', values: 8 8 stale}
      - {series: 'gpu_driver_node_gpus{node="lost", driver="a", pod="second"}', values: _ _ _ 7x10}
      - {series: 'gpu_driver_node_gpus{node="upgrading", driver="a"}', values: 8 8 stale}
      - {series: 'gpu_driver_node_gpus{node="rebooted", driver="a"}', values: 8 0 0 8x10}
      - {series: 'gpu_driver_node_gpus{node="new", driver="a"}', values: 0 0 8x11}
    alert_rule_test:
      - {alertname: GPUNodeLostGPUs, eval_time: 30m}
      - alertname: GPUNodeLostGPUs
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, node: lost, driver: a}
            exp_annotations:
              summary: Node lost offers fewer GPUs than it did within the last day.
              description: Run `kubectl gpu-driver explain lost`. A change of MIG or sharing settings does this too.

  - name: a sick GPU is named, unless it is mended at once
    interval: 5m
    input_series:
      - {series: 'gpu_driver_nodes_unhealthy{driver="sick"}', values: 0 1 1 1}
      - {series: 'gpu_driver_nodes_unhealthy{driver="mended"}', values: 0 0 1 0}
    alert_rule_test:
      - alertname: GPUUnhealthy
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, driver: sick}
            exp_annotations:
              summary: Nodes of GPU driver sick have a sick GPU.
              description: Run `kubectl gpu-driver status` for the GPU, the cause and the remedy.
