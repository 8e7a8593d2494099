#!/bin/sh
# Stands in for the operator: says how it was started, makes two requests and waits for SIGTERM.
trap 'exit 7' TERM
echo "arguments: $*"
echo "namespace: $OPERATOR_NAMESPACE, pod: $POD_NAME, manager: $DRIVER_MANAGER_IMAGE"
"$KUBECTL" get --raw /api/v1/nodes/control-plane >/dev/null
"$KUBECTL" get --raw /api/v1/namespaces/default/secrets
echo started
while :; do sleep 0.1; done
