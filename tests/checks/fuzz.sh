#!/usr/bin/env bash
# Fuzzes bpfast.load for so many seconds. What it finds is left in the current folder as crash-*.
source "$(dirname "$0")/copy-project.sh"
"$PYTHON" -m pip install -q atheris
"$PYTHON" "$ROOT/tests/checks/fuzz_load.py" "$SCRATCH" -max_total_time="${1:-120}" -timeout=10
