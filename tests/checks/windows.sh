#!/usr/bin/env bash
# Builds a Windows wheel with the real setup.py, and runs the tests on it, all under wine.
# Arguments: versions of Python. Needs micromamba, and Debian's wine, wine64 and
# gcc-mingw-w64-x86-64-win32.
source "$(dirname "$0")/copy-project.sh"

export WINEPREFIX=$SCRATCH/wine WINEDEBUG=-all
# No prompts for Mono or Gecko, no debugger, and Python's own C runtime.
export WINEDLLOVERRIDES="mscoree,mshtml=;winedbg.exe=d;ucrtbase=n,b"

# Python cannot start on the standard streams that wine makes of a terminal or a file.
windows_python() {
    # A program that starts while wine's last server is ending can fail without a word.
    wineserver --wait
    # Without cached bytecode, each new process would take half a minute over its imports.
    env -u PYTHONPATH -u PYTHONDONTWRITEBYTECODE wine "$home/python.exe" "$@" < /dev/null 2>&1 | cat
}

# Takes a folder, and what to install there. pip reads markers as Linux would, and so leaves out
# what only Windows needs.
install() {
    get_wheels "$1" "$version" win_amd64 colorama tzdata "${@:2}"
}

winecfg -v win10 < /dev/null 2>&1 | cat

for version in ${@:-3.11 3.12}; do
    echo "== Python $version"
    home=$SCRATCH/windows-$version site=$SCRATCH/windows-$version/Lib/site-packages
    get_python "$home" win-64 "python=$version"
    # Wine 8 has neither the WMI that `platform` asks for, nor CopyFile2.
    rm -f "$home/DLLs/_wmi.pyd"
    echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' > "$site/wine.pth"
    # Dask waits for two equal readings of the time of day, which advances in ticks on Windows.
    echo 'import time; time.time = lambda now=time.time: int(now() * 64) / 64' >> "$site/wine.pth"
    [ -d "$site/build" ] || install "$site" build Cython numpy setuptools

    # Without its source, the tests and the doctests can only find the package from the wheel.
    copy_project "tests-$version"
    rm -r bpfast
    copy_project "wheel-$version"
    export CC="Z:$home/python.exe Z:$PWD/tests/checks/wine_gcc.py"
    windows_python -m build --wheel --no-isolation > build.log || { tail -40 build.log; exit 1; }
    wheel=$(echo "$PWD"/dist/*.whl)
    # The tests of polars are skipped: wine 8 cannot load it.
    if [ -d "$site/pytest" ]; then install "$site" --no-deps "$wheel"; else install "$site" "$wheel[test]"; fi

    cd "$SCRATCH/tests-$version"
    # Wine 8 itself crashes while ONNX Runtime loads one of the first test's graphs. The manual's
    # links lead into the source, and its recipe for emlearn needs Microsoft's compiler.
    windows_python "${ALL_TESTS[@]}" \
        -k "not (test_a_model_inside_another_estimator or links_exist or pipelines.md)" \
        --ignore "Z:$site/bpfast/formats/torch_modules.py" --pyargs bpfast tests
done
