#!/usr/bin/env bash
# The tests under AddressSanitizer and UndefinedBehaviorSanitizer, and the threaded ones under
# ThreadSanitizer. Needs Debian's clang and libclang-rt-dev. Arguments: address, thread, or both.
source "$(dirname "$0")/copy-project.sh"

check() {
    local sanitizers=$1 runtime=$2
    shift 2
    copy_project "$runtime"
    build CC=clang LDSHARED="clang -shared" \
        BPFAST_CFLAGS="-O1 -gline-tables-only -fno-wrapv -fsanitize=$sanitizers -fno-sanitize-recover=all"
    # The sanitizer's runtime has to be in the program from the start, so Python gets a new main.
    echo 'int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }' > main.c
    read -ra libraries < <("$PYTHON" -c '
import sysconfig
print("-L{LIBDIR} -Wl,-rpath,{LIBDIR} -lpython{LDVERSION}".format(**sysconfig.get_config_vars()))')
    clang++ -fsanitize="$sanitizers" -x c main.c -Wl,--no-as-needed "${libraries[@]}" -o python
    PYTHONPATH=$PWD:$("$PYTHON" -c 'import site; print(*site.getsitepackages(), sep=":")') \
        PYTHONHOME=$("$PYTHON" -c 'import sys; print(sys.base_prefix)') \
        setarch -R ./python -m pytest -q --capture=sys -p no:cacheprovider "$@" 2>&1 | tee tests.log
    # A report in a Dask worker fails no test, because Dask runs the task again elsewhere.
    if grep "SUMMARY: .*Sanitizer" tests.log; then exit 1; fi
}

# Python never frees all that it has, and a refused allocation is a result that tests ask for.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=1
# The other libraries' threads are not instrumented, so only bpfast's own accesses are judged.
export TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1:allocator_may_return_null=1
export OPENBLAS_NUM_THREADS=1
for kind in ${@:-address thread}; do
    case $kind in
    address) check address,undefined asan -m "not subprocess and not resident" --ignore tests/test_installation.py ;;
    thread) check thread tsan -m "not forks and not subprocess and not resident" tests/test_threads.py \
        tests/engine/test_kernels.py tests/engine/test_operations.py tests/engine/test_muon.py \
        -k "thread or ctrl_c or gradients or wider or dropout" ;;
    esac
done
