"""The modern MLP and Muon, beside JAX and PyTorch."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers import modern
from benchmarks.report import Table
from benchmarks.timing import at_its_best, isolated

# With this many operations a step, no peer does better on one core than on all.
_LARGE = 1e8
_SMALL_WIDTH = 128


def _case(sizes: tuple[int, ...], batch: int, solver: str = "adamw") -> Case:
    """About 0.1 s of our training, and no more than 1,000 steps."""
    case = Case(sizes, batch, 0, 2, solver=solver)
    steps = int(np.clip(1.5e10 / case.operations, 20, 1000))
    return case._replace(rows=steps // 2 * batch)


def draw(seed: int, count: int) -> list[Case]:
    """Two to four hidden layers of one width. Every other case has at most 128 units."""
    random = np.random.default_rng(seed)

    def size(low: int, high: int) -> int:
        return round(np.exp(random.uniform(np.log(low), np.log(high))))

    return [
        _case((size(8, 300), *[size(*widths)] * random.integers(2, 5), size(3, 30)), size(16, 1024))
        for widths in ([(24, _SMALL_WIDTH), (_SMALL_WIDTH + 1, 768)] * count)[:count]
    ]


def run(options: Namespace) -> Iterator[Table]:
    """GELU, layer norm, residuals and AdamW, on shapes drawn from --seed."""
    table = Table(f"The modern MLP in float32, on shapes of seed {options.seed} (µs a step)")
    for case in draw(options.seed, options.count):
        large = case.operations > _LARGE
        theirs = {
            "jax": at_its_best(modern.with_jax, case, large=large),
            "torch": at_its_best(modern.with_torch, case, large=large),
            "torch.compile": at_its_best(modern.with_torch, case, True, large=large),
        }
        ours = isolated(modern.with_bpfast, case)
        table.add_race(case.name.removesuffix(", adamw"), ours, theirs, 1e6 / case.steps)
        small = case.sizes[1] <= _SMALL_WIDTH
        table.rows[-1]["× torch"] = theirs["torch"][0] / ours[0] if small else np.nan
    table.note_mean("ratio", "Against each case's best peer")
    table.note_mean("× torch", f"Against eager PyTorch, up to {_SMALL_WIDTH} units")
    yield table


def muon(options: Namespace) -> Iterator[Table]:
    """A step of Muon, beside one of our AdamW and one of PyTorch's Muon."""
    table = Table("Muon in float32, on the modern MLP (µs a step)")
    for width in (128, 192, 256):
        case = _case((64, width, width, width, 10), 256, "muon")
        ours = isolated(modern.with_bpfast, case)
        adamw = isolated(modern.with_bpfast, case._replace(solver="adamw"))
        theirs = {"torch": at_its_best(modern.with_torch, case)}
        table.add_race(case.name.removesuffix(", muon"), ours, theirs, 1e6 / case.steps)
        table.rows[-1]["÷ our AdamW"] = ours[0] / adamw[0]
    yield table
