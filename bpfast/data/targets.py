"""The targets that each loss is defined for."""

from typing import Any

import numpy as np

from bpfast import catalog
from bpfast.data.arrays import Array, is_sparse, pieces

# Wide enough for probabilities that were rounded to float32.
_SUM_TOLERANCE = 1e-4


def as_class_numbers(column: Any, name: str, classes: int) -> Array:
    """A table of one column, as int32 class numbers."""
    values = (column.toarray() if is_sparse(column) else column)[:, 0]
    with np.errstate(invalid="ignore"):
        numbers = values.astype(np.int32)
    wrong = (numbers != values) | (numbers.view(np.uint32) >= classes)
    if np.count_nonzero(wrong):
        raise ValueError(
            f"{name} has 1 column, so it must hold class numbers from 0 to {classes - 1}, but "
            f"row {wrong.argmax()} holds {values[wrong.argmax()]:g}."
        )
    return numbers


def check_targets(table: Any, name: str, loss: str, output_activation: str) -> None:
    """Raise a `ValueError` if a finite table holds targets that `loss` cannot take."""
    wanted = catalog.LOSSES[loss].targets
    if wanted == "any":
        return
    for piece in pieces(table):
        low, high = piece.min(), piece.max()
        if wanted == "counts":
            if low < 0:
                raise ValueError(f"loss={loss!r} needs {name} >= 0, but it holds {low:g}.")
        elif low < 0 or high > 1:
            raise ValueError(
                f"loss={loss!r} needs {name} in [0, 1], but it holds {low if low < 0 else high:g}."
            )
        elif output_activation == "softmax":
            sums = np.asarray(piece.sum(axis=1, dtype=np.float64)).ravel()
            worst = sums[np.abs(sums - 1).argmax()]
            if abs(worst - 1) > _SUM_TOLERANCE:
                raise ValueError(
                    f"A softmax's cross-entropy needs each row of {name} to sum to 1, but one sums "
                    f"to {worst:g}. For several labels a row, use output_activation='sigmoid'."
                )
