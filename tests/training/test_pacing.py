"""The pacer, on a made-up clock."""

import pytest

from bpfast.training import pacing
from bpfast.training.pacing import Pacer, useful_threads


def simulate(pacer, seconds_a_row, rows):
    """The total time, and the longest slice."""
    times = []
    while rows > 0:
        times.append(pacer.rows * seconds_a_row(pacer.threads))
        rows -= pacer.rows
        pacer.record(pacer.rows, times[-1])
    return sum(times), max(times)


@pytest.mark.parametrize(
    ("most", "cost", "best"),
    [
        (16, lambda n: 1 / n, 16),
        (16, lambda n: 1 / n + n / 16, 4),
        (8, lambda n: n, 1),
        (2, lambda n: n**5, 1),
        (1, lambda n: 1, 1),
    ],
)
def test_the_time_is_near_that_of_the_best_thread_count(most, cost, best):
    total, longest = simulate(Pacer(most, 1000), lambda threads: 1e-6 * cost(threads), 10**7)
    assert total < 1.05 * 10 * cost(best)
    assert longest < 0.1


def test_starved_threads_give_way_at_once(monkeypatch):
    pacer, clock = Pacer(8, 1e6), []
    monkeypatch.setattr(pacing, "_TICK", 0)
    monkeypatch.setattr(pacing, "process_time", lambda: pacer._started + sum(clock))
    for _ in range(4):
        clock.append(0.001 * pacer.threads)
        pacer.record(256, clock[-1])
    assert clock == [0.008, 0.008, 0.001, 0.001]


def test_a_clock_that_has_yet_to_tick_takes_no_threads_away(monkeypatch):
    monkeypatch.setattr(pacing, "_TICK", 1 / 64)
    monkeypatch.setattr(pacing, "process_time", lambda: 0.0)
    counts = set()
    simulate(Pacer(8, 1000), lambda threads: counts.add(threads) or 1e-6 / threads, 80_000)
    assert counts == {8, 4}  # the neighbouring count has its trial


def test_threads_come_back_when_the_cores_do():
    pacer = Pacer(2, 1000)
    simulate(pacer, lambda threads: 1e-6 * threads, 10**6)
    assert simulate(pacer, lambda threads: 1e-6 / threads, 10**7)[0] < 1.05 * 5


@pytest.mark.parametrize("rows_before", range(20_000, 100_000, 10_000))
def test_one_stall_does_not_keep_threads_away_for_long(rows_before, monkeypatch):
    monkeypatch.setattr(pacing, "_STARVED", 0)
    pacer = Pacer(2, 1000)
    simulate(pacer, lambda threads: 1e-6 / threads, rows_before)
    simulate(pacer, lambda threads: 2e-6, 1)
    assert simulate(pacer, lambda threads: 1e-6 / threads, 50_000)[0] < 1.3 * 0.025


def test_the_useful_threads_grow_as_the_root_of_a_large_steps_work():
    assert useful_threads(1000, 100, 1e9) == 1
    assert useful_threads(4000, 100, 1e9) == 4
    assert useful_threads(4e6, 100, 1e9) == 2 * useful_threads(1e6, 100, 1e9)
    assert useful_threads(4e6, 100, 4) == 1
