apiVersion: v2
name: gpu-operator
description: A stand-in for NVIDIA's chart, with the objects and the hook that matter to a migration
version: v26.7.0
dependencies:
  - {name: node-feature-discovery, version: 0.19.0, condition: nfd.enabled}
