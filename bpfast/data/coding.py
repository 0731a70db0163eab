"""How an MLP's y becomes its network's targets, and how its outputs are scored against y.

A coding is a small value that is decided once a fit, and can be applied to any part of the rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bpfast.data.arrays import Array, as_source, as_table, finite_source, is_sparse
from bpfast.data.labels import Labels, decide
from bpfast.data.scores import RSquared, accuracy
from bpfast.data.targets import check_targets
from bpfast.engine.rows import source as sources

Score = Callable[[Array], float]


class Targets(NamedTuple):
    """Checked targets."""

    y: Any  # as the user's scorer expects them
    encoded: Any  # as the default score compares them
    source: sources.Source
    sample_weight: Array | None


class ClassCoding(NamedTuple):
    """`class_weights` has one for each class or, for several labels a row, two for each label."""

    classes: Array
    multilabel: bool
    class_weights: Array | None = None

    @property
    def output_count(self) -> int:
        return len(self.classes) if self.multilabel or len(self.classes) > 2 else 1

    @property
    def output_activation(self) -> str:
        return "softmax" if len(self.classes) > 2 and not self.multilabel else "logistic"

    @property
    def output_weights(self) -> Array | None:
        """The weight of a 0, and of a 1, in each output's own term of the loss."""
        return self.class_weights if self.multilabel else None

    def totals(self, y: Any, sample_weight: Array | None) -> Array:
        return Labels.encode(y, self.classes, self.multilabel).totals(sample_weight)

    def encode(
        self, y: Any, weights: Array | None, dtype: np.dtype, name: str = "y", first_row: int = 0
    ) -> Targets:
        values = Labels.encode(y, self.classes, self.multilabel, name).values
        if self.multilabel:
            return Targets(y, values, as_source(values, name), weights)
        if self.class_weights is not None:
            weights = self.class_weights[values] * (1 if weights is None else weights)
        if len(self.classes) > 2:
            return Targets(y, values, sources.labels(values, len(self.classes)), weights)
        return Targets(y, values, sources.dense(values[:, None]), weights)

    def scorer(self, encoded: Any, weights: Array | None) -> Score:
        truth = encoded.toarray() if is_sparse(encoded) else encoded
        return lambda outputs: accuracy(truth, decide(outputs, self.multilabel), weights)

    def strata(self, encoded: Any) -> Array | None:
        """What a validation split keeps in proportion: as in scikit-learn, only two classes."""
        return encoded if self.output_count == 1 and not self.multilabel else None


class NumberCoding(NamedTuple):
    output_count: int
    output_activation: str
    loss: str
    output_weights: None = None

    def encode(
        self, y: Any, weights: Array | None, dtype: np.dtype, name: str = "y", first_row: int = 0
    ) -> Targets:
        table = as_table(y, name, column=True)
        if table.shape[1] != self.output_count:
            raise ValueError(
                f"{name} has {table.shape[1]} columns, but the network has {self.output_count} "
                f"outputs."
            )
        source = finite_source(table, name, dtype, first_row)
        check_targets(table, source, name, self.loss, self.output_activation)
        return Targets(y, table, source, weights)

    def scorer(self, encoded: Any, weights: Array | None) -> Score:
        return RSquared(encoded.toarray() if is_sparse(encoded) else encoded, weights)

    def strata(self, encoded: Any) -> None:
        return None


Coding = ClassCoding | NumberCoding
