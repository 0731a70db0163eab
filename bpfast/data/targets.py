"""The targets that each loss is defined for."""

from typing import Any

import numpy as np

from bpfast import catalog
from bpfast.data.arrays import pieces

# Wide enough for probabilities that were rounded to float32.
_SUM_TOLERANCE = 1e-4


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
