import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from problems import source_of

from bpfast import engine


@given(
    st.integers(1, 9),
    st.integers(1, 70) | st.just(2100),
    st.sampled_from(["f4", ">f8", "i1"]),
    st.sampled_from("CFS"),
)
def test_extremes_are_numpys(target, dtype, rows, columns, stored, form):
    values = np.random.RandomState(columns).randint(1, 99, (rows, columns)) - 50.5
    values = np.floor(values).astype(stored, order="F" if form == "F" else "C")
    values[values == 0] = 1
    table = scipy.sparse.csr_array(values.astype(float)) if form == "S" else values
    sums = values.sum(axis=1, dtype=float)
    expected = values.min(), values.max(), sums[np.abs(sums - 1).argmax()]
    assert engine.kernels(dtype).extremes(source_of(table)) == expected


@pytest.mark.parametrize("size", [1, 17, 200])
def test_are_finite_looks_at_every_value(target, dtype, size):
    arrays = [np.ones((2, 3), dtype), np.ones(size, dtype)]
    assert engine.kernels(dtype).are_finite(arrays)
    arrays[1][-1] = np.inf
    assert not engine.kernels(dtype).are_finite(arrays)
