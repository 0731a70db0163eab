"""A training step, beside scikit-learn, PyTorch and JAX."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.peers import with_estimators, with_jax, with_torch
from benchmarks.report import Table
from benchmarks.timing import at_its_best, isolated, peak

PEERS = {"sklearn": with_estimators.train_sklearn, "torch": with_torch.train, "jax": with_jax.train}


def compare(title: str, chosen: Sequence[Case], precision: str, options: Namespace) -> Table:
    table = Table(f"{title} in {precision} (µs a step)")
    most = isolated(peak, precision)
    peers = {name: train for name, train in PEERS.items() if name in options.peers and find_spec(name)}
    for case in chosen:
        arguments = (case, options.data, precision)
        seconds, loss = isolated(with_estimators.train_bpfast, *arguments)
        theirs = {name: at_its_best(train, *arguments) for name, train in peers.items()}
        best_seconds, best_loss = min(theirs.values())
        row = {"case": case.name, "data": case.load(options.data, precision)[0]}
        row["bpfast"] = 1e6 * seconds / case.steps
        row |= {name: 1e6 * result[0] / case.steps for name, result in theirs.items()}
        row["ratio"] = best_seconds / seconds
        if "sklearn" in theirs:
            row["× sklearn"] = theirs["sklearn"][0] / seconds
        row["of peak"] = f"{case.operations * case.steps / seconds / most:.0%}"
        table.add(row | {"loss": loss, "best peer's loss": best_loss})
    table.note_mean("ratio", "Against each case's best peer")
    if "sklearn" in peers:
        table.note_mean("× sklearn", "Against scikit-learn")
    table.notes.append(f"Measured peak of all cores: {most / 1e9:.0f} GFLOP/s.")
    return table


def headline(options: Namespace) -> Iterator[Table]:
    """The eight standing cases."""
    for precision in options.precision:
        yield compare("Training", cases.HEADLINE, precision, options)


def random_shapes(options: Namespace) -> Iterator[Table]:
    """Shapes, activations, solvers and batch sizes drawn from --seed."""
    for number, precision in enumerate(options.precision):
        chosen = cases.draw(options.seed + number, options.count)
        yield compare(f"Random shapes of seed {options.seed + number}", chosen, precision, options)
