"""Fits on Dask against the local fit: their accuracy, and their time on one and two workers."""

from argparse import Namespace
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks import datasets
from benchmarks.report import Table
from benchmarks.timing import best_of

CHUNKS = 14
DEEP = (256, 256, 256)


class Job(NamedTuple):
    data: str
    rows: int
    sizes: tuple[int, ...]
    solver: str
    iterations: int
    rate: float = 0.001

    def name(self, data: str) -> str:
        rate = f" at {self.rate}" * (self.rate != Job._field_defaults["rate"])
        return f"{data}, {'-'.join(map(str, self.sizes))}, {self.solver}{rate}, {self.iterations}"

    def load(self, folder: Path | None) -> tuple[str, datasets.Rows]:
        name, (X, y) = datasets.load(self.data, folder, self.rows, self.sizes[0], self.sizes[-1])
        return name, (X.astype(np.float32), y)

    def estimator(self, seed: int = 0) -> Any:
        import bpfast

        return (bpfast.MLPClassifier if self.sizes[-1] > 1 else bpfast.MLPRegressor)(
            hidden_layer_sizes=self.sizes[1:-1],
            solver=self.solver,
            max_iter=self.iterations,
            learning_rate_init=self.rate,
            precision="float32",
            n_threads=1,
            random_state=seed,
        )


SCORED = [
    Job("covertype", 15_120, (54, 100, 7), "adam", 30),
    Job("covertype", 15_120, (54, *DEEP, 7), "adam", 30),
    Job("letter", 20_000, (16, *DEEP, 26), "adam", 5),
    Job("letter", 20_000, (16, *DEEP, 26), "sgd", 30, 0.05),
    Job("magic", 19_020, (10, *DEEP, 2), "adam", 10),
    Job("protein", 45_730, (9, *DEEP, 1), "adam", 10),
    Job("mnist", 60_000, (784, 256, 10), "adam", 5),
    Job("mnist", 60_000, (784, 256, 10), "sgd", 5),
    Job("synthetic", 200_000, (54, *DEEP, 7), "adam", 20),
]
TIMED = [
    Job("synthetic", 20_000, (54, 100, 7), "adam", 30),
    Job("synthetic", 200_000, (54, *DEEP, 7), "adam", 2),
    Job("synthetic", 200_000, (54, *DEEP, 7), "adam", 10),
    Job("synthetic", 200_000, (54, *DEEP, 7), "lbfgs", 10),
    Job("synthetic", 1_000_000, (54, *DEEP, 7), "adam", 3),
    Job("synthetic", 2_000_000, (54, 100, 7), "adam", 20),
]


def start(workers: int) -> Any:
    from distributed import Client

    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60}
    client = Client(n_workers=workers, threads_per_worker=1, **here)
    client.run(lambda: import_module("bpfast.distributed").__name__)
    return client


def persisted(X: np.ndarray) -> Any:
    import dask.array as da
    from distributed import wait

    rows = da.from_array(X, (-(-len(X) // CHUNKS), -1)).persist()
    wait(rows)
    return rows


def scores(job: Job, folder: Path | None, seeds: int = 3) -> dict[str, Any]:
    """The mean test scores of the local fit, and of one on the current client."""
    from bpfast.distributed import fit

    name, (X, y) = job.load(folder)
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)
    order = np.argsort(y, kind="stable")
    X, y, found = X[order], y[order], []
    rows = persisted(X)
    for seed in range(seeds):
        models = job.estimator(seed).fit(X, y), fit(job.estimator(seed), rows, y)
        found.append([100 * model.score(X_test, y_test) for model in models])
    local, remote = np.mean(found, axis=0)
    return {"case": job.name(name), "local": f"{local:.1f}", "Dask": f"{remote:.1f}"}


def seconds(job: Job) -> dict[str, Any]:
    from bpfast.distributed import fit

    _, (X, y) = job.load(None)
    row = {"case": job.name(f"{job.rows:,} rows")}
    times = {"local": best_of(lambda: job.estimator().fit(X, y), 1)[0]}
    for workers, column in ((1, "1 worker"), (2, "2 workers")):
        with start(workers):
            rows = persisted(X)
            times[column] = best_of(lambda rows=rows: fit(job.estimator(), rows, y), 1)[0]
    return row | times


def run(options: Namespace) -> Iterator[Table]:
    """Accuracy on Dask against the local fit, and one local thread against one and two workers."""
    table = Table(f"Test accuracy or R², with {CHUNKS} chunks sorted by the target (%)")
    with start(2):
        for job in SCORED:
            table.add(scores(job, options.data))
    yield table

    table = Table("A whole fit, on one thread here or in each worker (seconds)")
    for job in TIMED:
        table.add(seconds(job))
    yield table
