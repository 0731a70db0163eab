"""The rows that training learns from."""

from typing import Any, NamedTuple

from bpfast.data.arrays import (
    Array,
    CountThreads,
    as_table,
    fingerprinted_source,
    finite_source,
    row_major,
)
from bpfast.data.targets import as_class_numbers, check_targets
from bpfast.engine.rows.source import Source, labels
from bpfast.model.layers import Binding


class Examples(NamedTuple):
    """Checked inputs and targets, of which only `rows` count where it is given."""

    inputs: Source
    targets: Source
    sample_weight: Array | None = None
    rows: Array | None = None
    fingerprints: Array | None = None  # of the rows that count, where the model keeps track
    copies: int = 1  # of each row of the inputs, one after another

    @property
    def row_count(self) -> int:
        return self.inputs.shape[0] if self.rows is None else len(self.rows)

    @property
    def total_weight(self) -> float:
        weights = self.sample_weight
        if weights is None:
            return float(self.row_count)
        return float((weights if self.rows is None else weights[self.rows]).sum())

    def only(self, rows: Array) -> "Examples":
        """These of all the rows."""
        fingerprints = None if self.fingerprints is None else self.fingerprints[rows]
        return self._replace(rows=rows, fingerprints=fingerprints)

    def by_rows(self) -> "Examples":
        """The same, laid out to be read many times or in any order."""
        inputs = row_major(self.inputs)
        targets = inputs if self.targets is self.inputs else row_major(self.targets)
        return self._replace(inputs=inputs, targets=targets)


def check_width(binding: Binding, table: Any) -> None:
    inputs = binding.architecture.layer_sizes[0]
    if table.shape[1] != inputs:
        raise ValueError(f"X has {table.shape[1]} columns, but the network has {inputs} inputs.")


def examples_for(
    binding: Binding,
    table: Any,
    T: Any,
    loss: str | None,
    sample_weight: Array | None = None,
    fingerprinted: bool = False,
    count_threads: CountThreads = None,
) -> Examples:
    """A result of `as_table` and its targets, checked against a network and its loss.

    With no loss, T is a gradient for the outputs, and the targets are its negative.
    """
    check_width(binding, table)
    (sizes, activations, *_), dtype = binding.architecture, binding.dtype
    name = "T" if loss else "output_gradient"
    if fingerprinted:
        inputs, fingerprints = fingerprinted_source(table, "X", dtype, 0, count_threads)
    else:
        inputs, fingerprints = finite_source(table, "X", dtype, 0, count_threads), None
    targets = as_table(T, name, column=True)
    rows, columns = targets.shape
    if rows != table.shape[0]:
        raise ValueError(f"{name} has {rows} rows, but X has {table.shape[0]}.")
    if loss and columns == 1 and activations[-1] == "softmax":
        source = labels(as_class_numbers(targets, name, sizes[-1]), sizes[-1])
    elif columns != sizes[-1]:
        raise ValueError(f"{name} has {columns} columns, but the network has {sizes[-1]} outputs.")
    elif loss is None:
        source = finite_source(
            -(targets if targets.dtype.kind == "f" else 1.0 * targets), name, dtype
        )
    else:
        source = inputs if targets is table else finite_source(targets, name, dtype)
        check_targets(targets, source, name, loss, activations[-1])
    return Examples(inputs, source, sample_weight, None, fingerprints)
