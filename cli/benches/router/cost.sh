#!/usr/bin/env bash
# usage: cost.sh DIR MODEL BATON. Installs Dynamo into DIR once, and runs cost.py. Needs root, for a network namespace.
set -euo pipefail
if ! "$1/bin/python" -c 'import dynamo.frontend' 2>/dev/null; then
  python3 -m venv "$1"
  "$1/bin/pip" install -q uv
  # This dependency does not install, and is not needed.
  echo "aisimulate ; sys_platform == 'never'" >"$1/skip.txt"
  "$1/bin/uv" pip install -q --native-tls -p "$1/bin/python" --override "$1/skip.txt" ai-dynamo==1.6.1
fi
# Dynamo listens on every interface, so it gets only loopback.
exec unshare --net sh -c 'ip link set lo up && exec python3 "$@"' - "$(dirname "$0")/cost.py" "$2" --baton "$3" --dynamo "$1/bin/python"
