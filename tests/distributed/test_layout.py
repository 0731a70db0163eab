import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bpfast.distributed.layout import Load, layout_for
from bpfast.distributed.shuffle import rows_dealt


def sizes(most):
    return st.floats(0, most).map(lambda exponent: int(10**exponent))


@given(sizes(10), sizes(4), sizes(5), sizes(3), sizes(7))
def test_every_round_has_rows_and_whole_batches(rows, width, batch, epochs, parameters):
    load = Load(rows, 8 * rows * width, min(batch, rows), epochs, parameters, 3 * parameters + 600)
    layout = layout_for(load)
    assert layout.blocks % layout.shards == 0
    assert layout.cuts[0] == 0
    assert (np.diff([*layout.cuts, rows // layout.blocks]) > 0).all()
    assert not any(cut % layout.batch_size for cut in layout.cuts)


def test_larger_jobs_get_more_shards_and_larger_sets_more_blocks():
    small, middling, large = (
        layout_for(Load(rows, 400 * rows, 200, 3, 150_000, 450_000.0))
        for rows in (2000, 200_000, 20_000_000)
    )
    assert [small.shards, middling.shards, large.shards] == [1, 2, 4]
    assert small.as_local
    assert 400 * 20_000_000 / large.blocks <= 64e6


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 9), st.integers(0, 99))
def test_each_row_is_dealt_once_and_evenly_whatever_the_chunks(counts, blocks, seed):
    firsts, rows = np.cumsum([0, *counts[:-1]]).tolist(), sum(counts)
    dealt = [rows_dealt(0, rows, number, blocks, seed) for number in range(blocks)]
    assert sorted(np.concatenate(dealt)) == list(range(rows))
    assert np.ptp(list(map(len, dealt))) <= 1
    for number, whole in enumerate(dealt):
        chunks = zip(firsts, counts, strict=True)
        parts = [first + rows_dealt(first, count, number, blocks, seed) for first, count in chunks]
        np.testing.assert_array_equal(np.concatenate(parts), whole)


def test_classes_that_take_turns_reach_every_block():
    assert 0.45 < np.mean(rows_dealt(0, 4000, 0, 2, seed=0) % 2) < 0.55
