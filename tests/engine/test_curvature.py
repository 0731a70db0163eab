"""The passes of L-BFGS and BFGS against NumPy twins, on every instruction set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from bpfast.engine.platform.team import Team
from bpfast.training.curvature import compiled

seeds = st.integers(0, 2**31)


def line_with_gradient(count, random):
    line = compiled().Line(random.randn(count))
    line.gradient[:] = random.randn(count)
    return line


def check_aim(line, estimate, wanted, step=1.0):
    """Aims, checks the direction, and returns the move made along it."""
    origin = line.point.copy()
    assert estimate.aim() == pytest.approx(line.gradient @ wanted, rel=1e-9)
    line.move(step)
    assert_allclose(line.point - origin, step * wanted, atol=1e-10 * (1 + abs(wanted).max()))
    return step * wanted


def two_loops(pairs, gradient):
    q, factors = gradient.copy(), []
    for s, y in reversed(pairs):
        factors.append(s @ q / (s @ y))
        q -= factors[-1] * y
    for s, y in pairs[-1:]:
        q *= s @ y / (y @ y)
    for (s, y), factor in zip(pairs, reversed(factors), strict=True):
        q += (factor - y @ q / (s @ y)) * s
    return q


@given(st.integers(1, 70), seeds)
def test_a_line_measures_its_gradient_and_can_retreat(target, count, seed):
    random = np.random.RandomState(seed)
    line = line_with_gradient(count, random)
    origin, first = line.point.copy(), line.gradient.copy()
    check_aim(line, compiled().RecentSteps(line), -first, 0.3)
    line.gradient[:] = second = random.randn(count)
    assert line.measure() == pytest.approx(-first @ second)
    assert line.largest == abs(second).max()
    assert line.length == pytest.approx(np.linalg.norm(second))
    line.retreat()
    assert_array_equal(line.point, origin)
    assert_array_equal(line.gradient, first)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200])
def test_a_gradient_without_a_finite_length_has_no_slope(target, value, random):
    for index in range(19):
        line = line_with_gradient(19, random)
        line.gradient[index] = value
        assert np.isnan(line.measure())


@given(st.integers(1, 40) | st.sampled_from([8191, 8193, 17_000]), seeds)
def test_recent_steps_equal_the_two_loop_recursion(target, count, seed):
    random = np.random.RandomState(seed)
    line, pairs = line_with_gradient(count, random), []
    estimate = compiled().RecentSteps(line)
    for _ in range(25):
        step, before = random.uniform(0.5, 2), line.gradient.copy()
        s = check_aim(line, estimate, -two_loops(pairs, before), step)
        line.gradient[:] += s * random.uniform(0.5, 2, count)
        y, chance = line.gradient - before, random.rand()
        estimate.learn(step, s @ y if chance > 0.1 else 0.0)
        if chance > 0.1:
            pairs = [*pairs[-9:], (s, y)]
        elif chance < 0.02:
            estimate.forget()
            pairs = []
        assert estimate.updates == len(pairs)


@given(st.integers(1, 70), seeds, st.booleans())
def test_the_inverse_hessian_equals_a_dense_matrix(target, count, seed, loaded):
    random = np.random.RandomState(seed)
    line, lower = line_with_gradient(count, random), np.tril_indices(count)
    matrix, dense = compiled().InverseHessian(line), 0.7 * np.eye(count)
    matrix.reset(0.7)
    if loaded:
        root = random.randn(count, count)
        dense = root @ root.T / count
        matrix.load(dense[lower])
    for _ in range(5):
        step, before = random.uniform(0.5, 2), line.gradient.copy()
        s = check_aim(line, matrix, -dense @ before, step)
        line.gradient[:] = random.randn(count)
        y = line.gradient - before
        u = dense @ y
        assert matrix.observe(step) == pytest.approx(y @ u)
        if random.rand() < 0.8:
            scale, ss, su, uu = random.uniform(0.5, 1.5), *random.randn(3) / (s @ s + u @ u)
            matrix.change(scale, ss, su, uu)
            dense = scale * dense + np.outer(s, ss * s + su * u) + np.outer(u, su * s + uu * u)
    matrix.store(stored := np.empty(len(lower[0])))
    assert_allclose(stored, dense[lower], atol=1e-10)


@pytest.mark.parametrize("count", [5, 600, 1001, 2300])
def test_threads_change_no_bit_of_the_product(target, count, random):
    lower, gradients = random.randn(count * (count + 1) // 2), random.randn(3, count)
    dense = np.zeros((count, count))
    dense[np.tril_indices(count)] = lower
    dense += np.tril(dense, -1).T
    points = []
    for threads in (1, 2, 3, 20):
        line, team = compiled().Line(np.zeros(count)), Team(threads)
        matrix = compiled().InverseHessian(line)
        matrix.load(lower)
        for line.gradient[:] in gradients:
            matrix.observe(1.0, team, threads)
            check_aim(line, matrix, -dense @ line.gradient)
        team.close()
        points.append(line.point)
    assert_array_equal(points, [points[0]] * 4)


def test_a_scale_that_grows_without_end_does_not_overflow(target):
    line = compiled().Line(np.zeros(1))
    line.gradient[:] = 1
    matrix = compiled().InverseHessian(line)
    matrix.reset(1.0)
    for _ in range(2000):
        check_aim(line, matrix, -line.gradient)
        matrix.observe(1.0)
        # H = 2 H - s s.T, which is 1 again, exactly.
        matrix.change(2.0, -1.0, 0.0, 0.0)


def test_a_triangle_of_another_size_is_refused(target, random):
    matrix = compiled().InverseHessian(line_with_gradient(4, random))
    for method in (matrix.load, matrix.store):
        with pytest.raises(ValueError, match="9 values are not a triangle of 4 rows"):
            method(np.ones(9))
