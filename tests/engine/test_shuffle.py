import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfast.engine.rows.shuffle import Rewind, shuffle


@given(st.integers(0, 3000), st.integers(0, 99))
def test_the_shuffle_is_numpys(rows, seed):
    ours, theirs = np.arange(rows), np.arange(rows)
    streams = [np.random.RandomState(seed) for _ in range(2)]
    shuffle(streams[0], ours)
    streams[1].shuffle(theirs)
    assert (ours.tolist(), streams[0].rand()) == (theirs.tolist(), streams[1].rand())


@pytest.mark.parametrize("generator", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("draws", [0, 5, 700])
def test_a_rewind_takes_back_any_draws(generator, draws):
    random = np.random.RandomState(generator(0))
    random.rand(draws)
    rewind, first = Rewind(random), random.rand(1000)
    rewind()
    np.testing.assert_array_equal(random.rand(1000), first)
