apiVersion: v2
name: node-feature-discovery
version: 0.19.0
