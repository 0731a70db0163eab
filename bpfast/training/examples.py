"""The rows that training learns from."""

from typing import NamedTuple

from bpfast.data.arrays import Array
from bpfast.engine.rows.source import Source


class Examples(NamedTuple):
    """Checked inputs and targets, of which only `rows` count where it is given."""

    inputs: Source
    targets: Source
    sample_weight: Array | None = None
    rows: Array | None = None
    fingerprints: Array | None = None  # of the rows that count, where the model keeps track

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
