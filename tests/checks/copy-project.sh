# Sourced by the checks: works in a scratch copy, so that no odd build lands in the checkout.
set -euo pipefail
PYTHON=${PYTHON:-python3}
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT

copy_project() {
    mkdir "$SCRATCH/$1"
    (cd "$ROOT" && git ls-files -co --exclude-standard -z | tar -c --null -T -) | tar -x -C "$SCRATCH/$1"
    cd "$SCRATCH/$1"
    export PYTHONPATH=$PWD
}

# Takes the environment for the build.
build() {
    env "$@" "$PYTHON" setup.py -q build_ext --inplace > build.log 2>&1 || { cat build.log; exit 1; }
}
