import numpy as np

READABLE_DTYPES: frozenset[np.dtype]

class Source:
    shape: tuple[int, int]
    dtype: np.dtype | None
    is_sparse: bool
    owners: object  # what keeps its memory alive. For dense rows, that is their array
    def mean_stored(self) -> float: ...
    def most_stored(self, rows: int) -> int: ...

def dense(values: np.ndarray) -> Source: ...
def sparse(values: np.ndarray, indices: np.ndarray, indptr: np.ndarray, width: int) -> Source: ...
def labels(classes: np.ndarray, width: int) -> Source: ...
def expanded(
    values: np.ndarray,
    copied: int,
    ramped: int,
    starts: np.ndarray,
    knots: np.ndarray,
    ramp_height: float,
) -> Source: ...
