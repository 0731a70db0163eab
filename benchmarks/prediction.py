"""predict_proba, beside ONNX Runtime and OpenVINO."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import bpfast
from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.peers.with_runtimes import RUNTIMES
from benchmarks.report import Table
from benchmarks.timing import isolated, peak, per_call, reading

NETWORKS = (
    ((16, 100, 26), "letter"),
    ((64, 100, 10), "synthetic"),
    ((784, 100, 10), "mnist"),
    ((54, 256, 256, 256, 7), "synthetic"),
    ((768, 256, 28), "synthetic"),
    ((784, 1024, 1024, 10), "mnist"),
)
BATCHES = (1, 6, 32, 256, 4096)
TRAINING_ROWS = 2000
# Each of a call's five loops takes this long.
LOOP_SECONDS = 0.02


class Call(NamedTuple):
    case: Case
    model: Any
    X: np.ndarray


def prepare(case: Case, batches: Sequence[int], folder: Path | None) -> list[Call]:
    """One model, trained a little so that its ReLUs are zero as often as in use."""
    _, X, y = case._replace(rows=max(*batches, TRAINING_ROWS)).load(folder, "float32")
    model = case.estimator(bpfast, batch_size=200, max_iter=3, solver="adam")
    model.fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS])
    return [Call(case._replace(batch=rows, solver="adam"), model, X[:rows]) for rows in batches]


def measure(library: str, calls: Sequence[Call]) -> list[float]:
    times = []
    for _, model, X in calls:
        predict = ours = partial(getattr(model, "predict_proba", model.predict), X)
        if library != "bpfast":
            # The bare network, so that the peer does no work on labels.
            predict = RUNTIMES[library](bpfast.to_onnx(model.network_).SerializeToString(), X)
            # A peer in a lower precision would fail this.
            np.testing.assert_allclose(predict().ravel(), ours().ravel(), atol=1e-4)
        times.append(per_call(predict, LOOP_SECONDS))
    return times


def floors(chosen: Sequence[Case]) -> list[dict[str, float]]:
    most = peak("float32")
    read = {weights: reading(4 * weights) for weights in {case.weights for case in chosen}}
    return [
        {"arithmetic": 2e6 * case.batch * case.weights / most, "reading": 1e6 * read[case.weights]}
        for case in chosen
    ]


def compare(title: str, calls: Sequence[Call]) -> Table:
    table = Table(f"{title} in float32 (µs a call)")
    ours = isolated(measure, "bpfast", calls)
    theirs = {
        name: np.min([isolated(measure, name, calls, cores=cores) for cores in (None, 1)], axis=0)
        for name in RUNTIMES
    }
    for number, floor in enumerate(isolated(floors, [call.case for call in calls])):
        peers = {name: (float(times[number]),) for name, times in theirs.items()}
        table.add_race(calls[number].case.name, (ours[number],), peers, 1e6)
        table.rows[-1] |= floor
    table.note_mean("ratio", "Against each case's better peer")
    return table


def standing(options: Namespace) -> Iterator[Table]:
    """predict_proba on 1 to 4,096 rows, beside ONNX Runtime and OpenVINO."""
    chosen = (Case(sizes, 0, 0, 0, data) for sizes, data in NETWORKS)
    calls = [call for case in chosen for call in prepare(case, BATCHES, options.data)]
    yield compare("predict_proba", calls)


def random_shapes(options: Namespace) -> Iterator[Table]:
    """The same on shapes, shares of zeros and batch sizes drawn from --seed."""
    chosen = cases.draw(options.seed, options.count)
    calls = [call for case in chosen for call in prepare(case, [case.batch], None)]
    yield compare(f"Prediction on random shapes of seed {options.seed}", calls)
