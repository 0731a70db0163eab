"""What training minimises, and on which rows."""

from typing import NamedTuple

from bpfast.data.arrays import Array
from bpfast.engine.source import Source


class Examples(NamedTuple):
    """Checked inputs and targets, of which only `rows` count where it is given."""

    inputs: Source
    targets: Source
    sample_weight: Array | None = None
    rows: Array | None = None

    @property
    def row_count(self) -> int:
        return self.inputs.shape[0] if self.rows is None else len(self.rows)


class Objective(NamedTuple):
    """A batch's loss. With m = mean_weight, and n its rows under "mean" and 1 under "sum":

    (Σ weight·E + alpha/2 · Σ w²) / (n·m) + weight_decay/2 · Σ w²
        + sparsity_weight · Σ KL(sparsity_target ‖ mean output of a first hidden unit)
    """

    loss: str = "squared_error"
    loss_shape: float = 0.0  # Huber's delta, or the quantile
    reduction: str = "mean"
    mean_weight: float = 1.0
    weight_decay: float = 0.0
    alpha: float = 0.0
    sparsity_target: float = 0.0
    sparsity_weight: float = 0.0
    unit_means: Array | None = None  # the mean outputs, where they come from more rows than these
    dropout: float = 0.0
    dropout_seed: int = 0
    drift: tuple[list[Array], list[Array]] | None = None  # taken off each step's gradient
    # These two change the loss that is reported, and not the gradient.
    clipped: bool = False  # probabilities stay a machine epsilon from 0 and 1
    error_factor: float = 1.0  # multiplies E
