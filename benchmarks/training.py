"""A training step, beside scikit-learn, PyTorch and JAX."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from sklearn.model_selection import train_test_split

from benchmarks import cases, datasets
from benchmarks.cases import Case
from benchmarks.peers import with_estimators, with_jax, with_torch
from benchmarks.report import Table
from benchmarks.timing import at_its_best, isolated, peak

PEERS = {"sklearn": with_estimators.train_sklearn, "torch": with_torch.train, "jax": with_jax.train}
# With this many operations a step, no peer does better on one core than on all.
_LARGE = 1e8


def share_of_peak(case: Case, precision: str, options: Namespace) -> float:
    seconds, _ = isolated(with_estimators.train_bpfast_densely, case, options.data, precision)
    return case.operations * case.steps / seconds / isolated(peak, precision)


def compare(title: str, chosen: Sequence[Case], precision: str, options: Namespace) -> Table:
    table = Table(f"{title} in {precision} (µs a step)")
    # Against bfloat16, a peer may use that or float32.
    precisions = {"bfloat16": ["float32", "bfloat16"]}.get(precision, [precision])
    most = isolated(peak, precision)
    for case in chosen:
        seconds, loss = isolated(with_estimators.train_bpfast, case, options.data, precision)
        theirs = {
            name: min(
                at_its_best(PEERS[name], case, options.data, each, large=case.operations > _LARGE)
                for each in precisions[: 1 if name == "sklearn" else 2]
            )
            for name in options.peers
        }
        best_seconds, best_loss = min(theirs.values())
        row: dict[str, Any] = {"case": case.name, "data": case.load(options.data, precision)[0]}
        row["bpfast"] = 1e6 * seconds / case.steps
        row |= {name: 1e6 * result[0] / case.steps for name, result in theirs.items()}
        row["floor"] = 1e6 * case.operations / most
        row["ratio"] = best_seconds / seconds
        if "sklearn" in theirs:
            row["× sklearn"] = theirs["sklearn"][0] / seconds
        if precision != "bfloat16" and case in cases.HEADLINE:
            row["of peak"] = f"{share_of_peak(case, precision, options):.0%}"
        table.add(row | {"loss": loss, "best peer's loss": best_loss})
    table.note_mean("ratio", "Against each case's best peer")
    full = [row for row, case in zip(table.rows, chosen, strict=True) if not case.zeros]
    if 0 < len(full) < len(chosen):
        table.note_mean("ratio", "The same, on inputs with no zeros", full)
    if "sklearn" in options.peers:
        table.note_mean("× sklearn", "Against scikit-learn")
    table.notes.append(f"Peak of all cores in {precision}: {most / 1e9:.0f} GFLOP/s.")
    return table


def headline(options: Namespace) -> Iterator[Table]:
    """The eight standing cases."""
    for precision in options.precision:
        yield compare("Training", cases.HEADLINE, precision, options)


def dense(options: Namespace) -> Iterator[Table]:
    """Wide layers on inputs with no zeros."""
    for precision in options.precision:
        yield compare("Training on dense inputs", cases.DENSE, precision, options)


def random_shapes(options: Namespace) -> Iterator[Table]:
    """Shapes, shares of zeros, activations, solvers and batch sizes drawn from --seed."""
    for seed, precision in enumerate(options.precision, options.seed):
        yield compare(
            f"Random shapes of seed {seed}", cases.draw(seed, options.count), precision, options
        )


def wide(options: Namespace) -> Iterator[Table]:
    """The share of the processor's peak on wide layers, with no zeros skipped."""
    table = Table("Share of the peak, over a whole fit")
    for case in cases.WIDE:
        shares = {p: f"{share_of_peak(case, p, options):.0%}" for p in ("float32", "float64")}
        table.add({"case": case.name} | shares)
    yield table


def bfloat16(options: Namespace) -> Iterator[Table]:
    """The eight cases in bfloat16, and what it does to test accuracy."""
    import bpfast

    yield compare("Training", cases.HEADLINE, "bfloat16", options)
    table = Table("Test accuracy, the mean of five seeds (%)")
    for name, rows, sizes, epochs in (
        ("mnist", 60_000, (784, 10), 10),
        ("letter", 20_000, (16, 26), 60),
    ):
        name, data = datasets.load(name, options.data, rows, *sizes)
        X, X_test, y, y_test = train_test_split(*data, random_state=0, stratify=data[1])
        row: dict[str, Any] = {"case": f"{name}, hidden layers of 256 and 128"}
        for precision in ("float32", "bfloat16"):
            models = (
                bpfast.MLPClassifier(
                    (256, 128), max_iter=epochs, precision=precision, random_state=s
                )
                for s in range(5)
            )
            row[precision] = f"{20 * sum(m.fit(X, y).score(X_test, y_test) for m in models):.2f}"
        table.add(row)
    yield table
