# Sourced by the checks: works in a scratch copy, so that no odd build lands in the checkout.
set -euo pipefail
PYTHON=${PYTHON:-python3}
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# A folder given as BPFAST_SCRATCH stays, so that the next run can reuse its downloads and builds.
SCRATCH=${BPFAST_SCRATCH:-$(mktemp -d)}
trap '[ -n "${BPFAST_SCRATCH:-}" ] || rm -rf "$SCRATCH"' EXIT
# test_installation.py would build the package again.
ALL_TESTS=(-m pytest -q --tb=short -p no:cacheprovider --ignore tests/test_installation.py)

copy_project() {
    rm -rf "${SCRATCH:?}/$1/tests"
    mkdir -p "$SCRATCH/$1"
    (cd "$ROOT" && git ls-files -co --exclude-standard -z | tar -c --null -T -) | tar -x -C "$SCRATCH/$1"
    cd "$SCRATCH/$1"
    export PYTHONPATH=$PWD
}

# Takes the environment for the build.
build() {
    env "$@" "$PYTHON" setup.py -q build_ext --inplace > build.log 2>&1 || { cat build.log; exit 1; }
}

# Takes a folder, one of conda's platforms, and a Python from conda-forge.
get_python() {
    [ -d "$1/conda-meta" ] || micromamba create -q -y -p "$1" --platform "$2" -c conda-forge "$3"
}

# Takes a folder, a version of Python, one of pip's platforms, and what to install for those.
get_wheels() {
    "$PYTHON" -m pip install -q --no-compile --no-warn-conflicts --root-user-action ignore --upgrade \
        --target "$1" --python-version "$2" --platform "$3" --only-binary :all: "${@:4}"
}

# The project's dependencies on this system, one a line.
dependencies() {
    "$PYTHON" -c '
import sys, tomllib
from packaging.requirements import Requirement
for line in tomllib.load(sys.stdin.buffer)["project"]["dependencies"]:
    if (each := Requirement(line)).marker is None or each.marker.evaluate():
        print(f"{each.name}{each.specifier}")' < "$ROOT/pyproject.toml"
}
