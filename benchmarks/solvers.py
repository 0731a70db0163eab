"""How soon each solver reaches an accuracy."""

import math
from argparse import Namespace
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers import start
from benchmarks.peers.resumable import FLOAT64, PEERS, RATE, Learner
from benchmarks.report import Table
from benchmarks.simulators import SIMULATORS
from benchmarks.timing import best_of, isolated, settle
from bpfast import Network
from bpfast.catalog import SOLVERS
from bpfast.data.arrays import Array

SECONDS = 3.0
TEST_ROWS = 4000
# Each race, with the test errors to reach. `data` names the simulator.
RACES = (
    (Case((8, 26, 26, 1), 100, 2000, 1, "borehole", "tanh"), (1e-2, 1e-3, 1e-4)),
    (Case((8, 64, 64, 1), 100, 50_000, 1, "robot arm", "tanh"), (0.3, 0.2, 0.15)),
)


def regressor(sizes: tuple[int, ...], threads: int | None = None) -> Network:
    return Network(
        sizes, activation="tanh", output_activation="identity", n_threads=threads, random_state=0
    )


def split(simulator: str, rows: int) -> tuple[Array, Array, Array, Array]:
    """Inputs and targets to train on, and others to test on."""
    X, T = SIMULATORS[simulator].sample(rows + TEST_ROWS, seed=0)
    return X[:rows], T[:rows], X[rows:], T[rows:]


def error_of(outputs: Array, T: Array) -> float:
    return float(np.sqrt(np.mean((outputs.ravel() - T.ravel()) ** 2)))


def train_for_a_while(simulator: str, solver: str) -> tuple[float, float]:
    """The seconds and the test error of one call, since L-BFGS forgets between calls."""
    X, T, X_test, T_test = split(simulator, 2000)

    def train(epochs: int) -> Network:
        net = regressor((X.shape[1], 24, 24, 1), threads=1)
        net.train(X, T, epochs=epochs, solver=solver)
        return net

    pilot, _ = best_of(lambda: train(200), 2)
    seconds, net = best_of(lambda: train(round(200 * SECONDS / pilot)), 1)
    return seconds, error_of(net.predict(X_test), T_test)


def equal_time() -> Table:
    table = Table(f"Test error after about {SECONDS:g} s on one core (n-24-24-1, 2,000 rows)")
    for name in SIMULATORS:
        row, errors = {"case": name}, []
        for solver in ("lbfgs", "bfgs"):
            seconds, error = train_for_a_while(name, solver)
            row |= {solver: f"{error:.1e}", f"{solver}, seconds": seconds}
            errors.append(error)
        table.add(row | {"gain": errors[0] / errors[1]})
    table.note_mean("gain", "L-BFGS's error over BFGS's")
    return table


def iteration_cost() -> Table:
    table = Table("An iteration on 2,000 rows (µs)")
    X, T, *_ = split("borehole", 2000)

    def cost(sizes: tuple[int, ...], threads: int | None, **settings: Any) -> float:
        seconds, history = best_of(
            lambda: regressor(sizes, threads).train(X, T, epochs=1000, batch_size=None, **settings)
        )
        return 1e6 * seconds / history.epochs

    for width, threads in ((12, 1), (27, 1), (27, None), (50, 1)):
        sizes = (8, width, width, 1)
        # An epoch of descent on the whole set is one gradient, and next to nothing else.
        gradient = cost(sizes, threads, solver="sgd", learning_rate=0.01, shuffle=False)
        lbfgs, bfgs = (cost(sizes, threads, solver=solver) for solver in ("lbfgs", "bfgs"))
        case = f"{width * (width + 11) + 1:,} weights, {'one core' if threads else 'all cores'}"
        costs = {"gradient": gradient, "lbfgs": lbfgs, "bfgs": bfgs}
        table.add({"case": case} | costs | {"bfgs / gradient": bfgs / gradient})
    return table


def with_bpfast(case: Case, X: Array, T: Array) -> Learner:
    net = regressor(case.sizes)
    net.weights[:], net.biases[:] = zip(*start.weights(case, FLOAT64), strict=True)
    settings: dict[str, Any] = {"batch_size": case.batch, "learning_rate": RATE}
    if case.solver == "sgd":
        settings |= {"learning_rate": 0.05, "momentum": 0.9}
    if SOLVERS[case.solver].whole_set:
        settings = {"batch_size": None}
    return Learner(
        lambda epochs: net.train(X, T, epochs=epochs, solver=case.solver, **settings), net.predict
    )


def times_to(errors: tuple[float, ...], library: str, case: Case) -> list[float]:
    """The seconds of training after which the test error was first seen below each of these."""
    X, T, X_test, T_test = split(case.data, case.rows)
    learner = (PEERS | {"bpfast": with_bpfast})[library](case, X, T)
    settle()
    times, seconds, done = [math.inf] * len(errors), 0.0, 0
    while seconds < SECONDS and times[-1] == math.inf:
        # L-BFGS forgets between calls, except in PyTorch, so no call is only a few iterations.
        epochs = max(30 if SOLVERS[case.solver].whole_set else 1, done // 5)
        began = perf_counter()
        learner.train(epochs)
        seconds, done = seconds + perf_counter() - began, done + epochs
        reached = error_of(learner.predict(X_test), T_test)
        for number, error in enumerate(errors):
            if reached <= error and seconds <= SECONDS:
                times[number] = min(times[number], seconds)
    return times


def race(case: Case, errors: tuple[float, ...]) -> Table:
    shape = "-".join(map(str, case.sizes))
    table = Table(f"Seconds to a test error ({case.data}, {shape}, {case.rows:,} rows)")
    entries = [("bpfast", solver) for solver in SOLVERS]
    entries += [(peer, solver) for peer in PEERS for solver in ("adam", "lbfgs")]
    for library, solver in entries:
        runs = [
            isolated(times_to, errors, library, case._replace(solver=solver), cores=cores)
            for cores in ((None,) if library == "bpfast" else (None, 1))
        ]
        times = [time if time < math.inf else math.nan for time in np.min(runs, axis=0).tolist()]
        table.add(
            {"case": f"{library}, {solver}"} | dict(zip(map(str, errors), times, strict=True))
        )
    table.notes.append(
        f"A blank was not reached in {SECONDS:g} s. A peer has its better of one core and all."
    )
    return table


def small_fits() -> Table:
    from sklearn import neural_network
    from threadpoolctl import threadpool_limits

    import bpfast

    def cost(case: Case, library: Any) -> tuple[float]:
        _, X, y = case.load(None, "float64")
        seconds, model = best_of(lambda: case.estimator(library, tol=0).fit(X, y), 10)
        return (seconds / model.n_iter_,)

    table = Table("An iteration of an MLP's L-BFGS on a small network (µs)")
    for sizes, rows in ((2, 8, 1), 50), ((4, 10, 3), 150), ((10, 32, 1), 500), ((64, 32, 10), 1797):
        case = Case(sizes, rows, rows, 100, solver="lbfgs", activation="tanh")
        ours = cost(case, bpfast)
        # On problems this small, more BLAS threads only slow scikit-learn down.
        with threadpool_limits(1, "blas"):
            theirs = cost(case, neural_network)
        table.add_race(case.name, ours, {"scikit-learn": theirs}, 1e6)
    table.note_mean("ratio", "Lead")
    return table


def run(options: Namespace) -> Iterator[Table]:
    """BFGS beside L-BFGS on simulators, and each solver's time to an accuracy beside the peers."""
    yield isolated(equal_time)
    yield isolated(iteration_cost)
    yield isolated(small_fits)
    for case, errors in RACES:
        yield race(case, errors)
