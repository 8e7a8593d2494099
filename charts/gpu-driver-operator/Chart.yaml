apiVersion: v2
name: gpu-driver-operator
description: Installs and upgrades NVIDIA GPU drivers, and the components that offer the GPUs to pods
type: application
version: 0.1.1
appVersion: "0.1.1"
kubeVersion: ">= 1.29.0-0"
keywords: [gpu, nvidia, driver, operator]
