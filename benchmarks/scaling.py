"""Data beyond memory, crowded cores, and Dask workers."""

import subprocess
import sys
import tempfile
import tracemalloc
from argparse import Namespace
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count
from sklearn.model_selection import train_test_split

from benchmarks import cases, datasets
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


def on_workers(workers: int, model: Any, X: np.ndarray, y: np.ndarray) -> tuple[float, Any]:
    import dask.array as da
    from distributed import Client, wait

    import bpfast

    with Client(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=60,
    ) as client:
        client.run(lambda: import_module("bpfast.distributed").__name__)
        rows = da.from_array(X, (-(-len(X) // 4), -1)).persist()
        wait(rows)
        return best_of(lambda: bpfast.distributed.fit(model, rows, y), 1)


def dask(options: Namespace) -> Iterator[Table]:
    """Accuracy on Dask against the local fit, and one worker against two."""
    import bpfast

    table = Table("Test accuracy with 4 chunks, sorted as the file is (%)")
    for name, rows, sizes in (("letter", 20_000, (16, 26)), ("magic", 19_020, (10, 2))):
        name, (X, y) = datasets.load(name, options.data, rows, *sizes)
        training, test = map(np.sort, train_test_split(np.arange(rows), random_state=0, stratify=y))
        for solver in ("adam", "sgd"):
            model = bpfast.MLPClassifier(solver=solver, random_state=0)
            local = model.fit(X[training], y[training]).score(X[test], y[test])
            remote = on_workers(2, model, X[training], y[training])[1].score(X[test], y[test])
            table.add(
                {
                    "case": f"{name}, {solver}",
                    "local": f"{100 * local:.2f}",
                    "Dask": f"{100 * remote:.2f}",
                }
            )
    yield table

    table = Table("54-256-256-256-7 on 200,000 rows, one thread a worker (seconds)")
    X, y = datasets.synthetic(200_000, 54, 7)
    for solver, iterations in (("lbfgs", 3), ("adam", 2)):
        model = bpfast.MLPClassifier(
            (256,) * 3,
            solver=solver,
            max_iter=iterations,
            precision="float32",
            n_threads=1,
            random_state=0,
        )
        row = {
            "case": f"{solver}, {iterations} iterations",
            "local": best_of(lambda model=model: model.fit(X, y), 1)[0],
        }
        table.add(
            row | {f"{n} worker{'s' * (n > 1)}": on_workers(n, model, X, y)[0] for n in (1, 2)}
        )
    yield table
