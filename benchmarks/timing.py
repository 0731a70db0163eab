"""Clocks, fresh processes, and the processor's peak."""

import os
import platform
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

import numpy as np
from joblib import cpu_count

Result = TypeVar("Result")
REPEATS = 3
# Settings that hold the peers to AVX2. The products of ONNX Runtime and OpenVINO heed none.
PEERS_ON_AVX2 = {
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # JAX's YNNPACK heeds no limit, so its products must go to oneDNN instead.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
}


def best_of(work: Callable[[], Result], repeats: int = REPEATS) -> tuple[float, Result]:
    """The shortest time of several calls, in seconds, and the last call's result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def settle() -> None:
    """Wait until the BLAS threads that made the data have stopped spinning."""
    time.sleep(0.3)


def per_call(work: Callable[[], Any], seconds: float = 0.1) -> float:
    """The time of one short call, from the best of several loops."""
    count = max(1, int(seconds / best_of(work)[0]))

    def loop() -> None:
        for _ in range(count):
            work()

    return best_of(loop, 5)[0] / count


def _enter(cores: int | None) -> None:
    warnings.simplefilter("ignore")
    if cores is not None and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def isolated(work: Callable[..., Result], *arguments: Any, cores: int | None = None) -> Result:
    """Call `work` in a new process, on all cores or on so many."""
    before = dict(os.environ)
    # A BLAS that is held to an older processor's kernels is not at its best.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    if os.environ.get("BPFAST_TARGET") == "avx2":
        os.environ.update(PEERS_ON_AVX2)
    if cores is not None:
        os.environ["OMP_NUM_THREADS"] = str(cores)
    try:
        with ProcessPoolExecutor(1, get_context("spawn"), _enter, (cores,)) as pool:
            return pool.submit(work, *arguments).result()
    finally:
        os.environ.clear()
        os.environ.update(before)


def at_its_best(work: Callable[..., Any], *arguments: Any, large: bool = False) -> Any:
    """A peer's result on all cores or, unless the work is `large`, on one if that is quicker.

    Results start with a time.
    """
    return min(isolated(work, *arguments, cores=cores) for cores in (None, 1)[: 2 - large])


def peak(precision: str) -> float:
    """Floating-point operations a second, with every core running nothing but fmas."""
    from bpfast import engine
    from bpfast.data.arrays import DTYPES

    burn, cores = engine.kernels(DTYPES[precision], precision == "bfloat16").burn, cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        seconds, results = best_of(lambda: list(pool.map(burn, [100_000_000] * cores)), 5)
    return sum(operations for operations, _ in results) / seconds


def reading(size: int) -> float:
    """The seconds that one core takes to read so many bytes, again and again."""
    from bpfast import engine

    values, nothing = [np.ones(size // 8)], [np.ones(1)]
    read = engine.kernels(np.dtype(float)).are_finite
    return per_call(lambda: read(values), 0.02) - per_call(lambda: read(nothing), 0.02)


def machine() -> dict[str, Any]:
    from cpuinfo import get_cpu_info

    from bpfast import engine

    cpu = get_cpu_info()
    return {
        "processor": f"{cpu.get('brand_raw')} (family {cpu.get('family', 'unknown')})",
        "cores": cpu_count(),
        "target": engine.target(),
        "python": platform.python_version(),
    }
