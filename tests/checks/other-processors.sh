#!/usr/bin/env bash
# The kernel tests on other processors, compilers and versions. Arguments choose among them.
# Needs Debian's qemu-user, gcc-aarch64-linux-gnu and clang, and python3.12 and python3.13.
source "$(dirname "$0")/copy-project.sh"

KERNEL_TESTS=(-m pytest -q -p no:cacheprovider -m "not subprocess" tests/engine -k "not million and not two_to_the_31")
ALL_TESTS=(-m pytest -q -p no:cacheprovider --ignore tests/test_installation.py)
# An emulated processor must not be held to the host's BLAS kernels.
unset OPENBLAS_CORETYPE

emulated() {
    [ -d "$SCRATCH/native" ] || { copy_project native && build; }
    cd "$SCRATCH/native"
    PYTHONPATH=$PWD BPFAST_TEST_EXAMPLES=8 qemu-x86_64 -cpu "$1" "$(command -v "$PYTHON")" "${KERNEL_TESTS[@]}" "${@:2}"
}

aarch64() {
    local root=$SCRATCH/arm-root state=$SCRATCH/arm-apt
    mkdir -p "$root" "$state"/{lists/partial,archives/partial}
    touch "$state/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends python3 libpython3-dev libstdc++6
    for package in "$state"/archives/*.deb; do dpkg -x "$package" "$root"; done
    local version
    version=$(readlink "$root/usr/bin/python3" | sed s/python//)
    "$PYTHON" -m pip install -q --target "$root/site" --only-binary :all: --python-version "$version" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        scikit-learn pytest pytest-timeout hypothesis mpmath
    copy_project aarch64
    build CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" _PYTHON_HOST_PLATFORM=linux-aarch64 \
        SETUPTOOLS_EXT_SUFFIX=.so CFLAGS="-I$root/usr/include/python$version -I$root/usr/include"
    PYTHONHOME=$root/usr PYTHONPATH=$PWD:$root/site BPFAST_TEST_EXAMPLES=8 \
        qemu-aarch64 -L "$root" "$root/usr/bin/python3" "${KERNEL_TESTS[@]}"
}

# Takes a name, a Python, and requirements beyond the project's own.
environment() {
    copy_project "$1"
    "$2" -m venv .venv
    .venv/bin/python -m pip install -q --editable ".[dev]" "${@:3}"
    .venv/bin/python "${ALL_TESTS[@]}"
}

for check in ${@:-nehalem haswell aarch64 clang python3.12 python3.13 oldest}; do
    echo "== $check"
    case $check in
    nehalem) emulated Nehalem ;;
    # qemu 7 faults on the lanes that a masked load leaves out, which no real processor does.
    haswell) emulated Haswell --deselect tests/engine/test_memory.py::test_arrays_beside_a_guard_page_are_not_overread \
        --deselect tests/engine/test_memory.py::test_storing_weights_writes_nothing_past_them ;;
    aarch64) aarch64 ;;
    clang) copy_project clang && build CC=clang LDSHARED="clang -shared" && "$PYTHON" "${ALL_TESTS[@]}" ;;
    oldest) environment oldest "$PYTHON" $("$PYTHON" -c '
import sys, tomllib
print(*(r.replace(">=", "==") for r in tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"]))' "$ROOT/pyproject.toml") ;;
    *) environment "$check" "$check" ;;
    esac
done
