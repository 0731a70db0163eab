"""Data beyond memory, and crowded cores."""

import subprocess
import sys
import tempfile
import tracemalloc
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from benchmarks import cases
from benchmarks.report import Table
from benchmarks.timing import best_of, isolated


def fit_memmap(rows: int, dtype: str, order: Any, early_stopping: bool) -> dict[str, Any]:
    import bpfast

    with tempfile.TemporaryDirectory() as folder:
        path, random = Path(folder, "rows"), np.random.default_rng(0)
        X = np.memmap(path, dtype, "w+", shape=(rows, 32), order=order)
        for piece in np.array_split(X, 100):
            piece[:] = random.integers(2, size=piece.shape)
        X.flush()  # or the disk would be written during the fit
        X = np.memmap(path, dtype, "r", shape=X.shape, order=order)
        y = (X[:, 0] + X[:, 1]).astype(np.int8)
        model = bpfast.MLPClassifier(max_iter=1, precision="float32", early_stopping=early_stopping)
        tracemalloc.start()
        seconds, _ = best_of(lambda: model.fit(X, y), 1)
        held, fitting = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        model.predict_proba(X)
        predicting = tracemalloc.get_traced_memory()[1] - held
    return {
        "case": f"{rows:,} × 32, {dtype}, order {order}" + ", early stopping" * early_stopping,
        "X, MB": X.nbytes / 1e6,
        "fit, MB": fitting / 1e6,
        "predict_proba, MB": predicting / 1e6,
        "epoch, s": seconds,
    }


def memory(options: Namespace) -> Iterator[Table]:
    """Peak allocations while fitting and predicting on a read-only memory map."""
    table = Table("A memory map, trained on in float32")
    for form in (("uint8", "C", False), ("float64", "C", True), ("float32", "F", False)):
        for rows in (10**6, 10**7):
            table.add(isolated(fit_memmap, rows, *form))
    yield table


def crowded(case: cases.Case, threads: int | None) -> tuple[float, float]:
    """Seconds on one thread, and on `threads`, even if the cores are fewer."""
    import bpfast
    from bpfast.model import layers

    if threads:
        layers.allowed_threads = lambda n_threads: n_threads
    _, X, y = case.load(None, "float32")
    models = [case.estimator(bpfast, n_threads=count) for count in (1, threads)]
    alone, together = (best_of(lambda model=model: model.fit(X, y))[0] for model in models)
    return alone, together


def neighbours(options: Namespace) -> Iterator[Table]:
    """Threads without cores of their own."""
    table = Table("Crowded cores (time, as a multiple of one thread's)")
    for case in (cases.HEADLINE[index] for index in (1, 2, 6)):
        alone, eight = isolated(crowded, case, 8, cores=1)
        spin = [
            sys.executable,
            "-c",
            "import time\nend = time.time() + 120\nwhile time.time() < end: pass",
        ]
        others = [subprocess.Popen(spin) for _ in range(cpu_count() - 1)]
        try:
            busy_alone, default = isolated(crowded, case, None)
        finally:
            for other in others:
                other.kill()
                other.wait()
        table.add(
            {
                "case": case.name,
                "8 threads on 1 core": eight / alone,
                "default, other cores busy": default / busy_alone,
            }
        )
    yield table
