"""Muon's orthogonal step."""

import numpy as np
import pytest
import twin
from hypothesis import given
from hypothesis import strategies as st
from problems import SOLVERS, Method, Problem, assert_close, assert_same_bits, heights, widths

from bpfast import engine
from bpfast.engine import Update

FLOAT32 = np.dtype(np.float32)
# Around the edges of a band and a panel too.
sides = widths | st.sampled_from([95, 96, 97, 145, 257, 300])
options = st.sampled_from(
    [{}, {"muon_steps": 2}, {"clip_norm": 0.1, "average": 0.5, "warmup_steps": 2}]
)


def first_direction(gradient, **run):
    """Muon's first step on one matrix with this gradient, without its scale."""
    problem = Problem.draw(
        gradient.shape,
        len(gradient),
        gradient.dtype,
        output="identity",
        loss="linear",
        reduction="sum",
    )
    weights, biases = problem.graph.parameters
    problem.graph = problem.graph._replace(
        parameters=(weights._replace(hidden_matrix=True), biases)
    )
    problem.X, problem.T = np.eye(len(gradient), dtype=gradient.dtype), gradient
    problem["weights.0"][:] = 0
    step = problem.run(Method("muon", Update(1.0)), **run)[0][0]
    return step / (0.2 * np.sqrt(max(gradient.shape)))


@given(sides, sides, st.integers(1, 4))
def test_the_direction_is_the_twins(target, dtype, height, width, threads):
    gradient = np.random.RandomState(0).randn(height, width).astype(dtype)
    direction = first_direction(gradient, threads=[threads])
    # The five steps multiply a small singular value, and its rounding, by 3.4445 ** 5.
    bound = 485 * np.finfo(dtype).eps
    np.testing.assert_allclose(direction, twin.orthogonalized(gradient.astype(float)), atol=bound)


@pytest.mark.parametrize("size", [0, 1e-30, 1e25])
def test_a_gradient_of_any_size_gives_the_twins_direction(target, size, random):
    gradient = size * random.randn(40, 20)
    # Below a norm of 1e-7 the direction is no longer scaled up, so the momentum's factor shows.
    expected = twin.orthogonalized((1 - 0.95**2) * gradient)
    assert_close([first_direction(np.float32(gradient))], [expected], FLOAT32)


@given(sides, sides, st.sampled_from([1, 5, 1000]))
def test_in_bfloat16_it_is_as_near_to_the_exact_direction_as_pytorchs(height, width, rank):
    torch, random = pytest.importorskip("torch"), np.random.RandomState(0)
    gradient = np.float32(random.randn(height, rank) @ random.randn(rank, width))
    gradient += gradient.std() * np.float32(random.randn(height, width)) / 10
    ours = first_direction(gradient, kernels=engine.kernels(FLOAT32, True), rounds=False)
    weights = torch.zeros(gradient.shape, requires_grad=True)
    weights.grad = -torch.tensor(gradient)
    torch.optim.Muon([weights], 1.0, adjust_lr_fn="match_rms_adamw").step()
    theirs = weights.detach().numpy() / (0.2 * np.sqrt(max(height, width)))
    exact = twin.orthogonalized(gradient.astype(float))
    assert np.linalg.norm(theirs - exact) < 0.2 * np.linalg.norm(exact)
    assert np.linalg.norm(ours - exact) <= 1.5 * np.linalg.norm(theirs - exact)


@given(st.lists(sides, min_size=3, max_size=5), heights, options, st.booleans())
def test_training_is_the_twins(target, sizes, batch_size, options, sparse):
    problem = Problem.draw(sizes, 2 * batch_size + 1, np.float64, "gelu", alpha=0.1)
    problem.check_training(SOLVERS["muon"].having(batch_size, **options), 1, sparse=sparse)


@given(
    st.lists(sides, min_size=3, max_size=5),
    heights,
    options,
    st.lists(st.integers(1, 7), min_size=1, max_size=2),
    st.booleans(),
)
def test_any_threads_give_the_same_bits(sizes, batch_size, options, threads, bfloat16):
    problem, kernels = (
        Problem.draw(sizes, 2 * batch_size + 1, FLOAT32),
        engine.kernels(FLOAT32, bfloat16),
    )
    kernels.poison_memory(True)
    problem.check_threads(SOLVERS["muon"].having(batch_size, **options), threads, kernels=kernels)


def test_bfloat16_kernels_can_leave_the_layers_products_unrounded():
    problem, method = Problem.draw((64, 64, 64), 128, FLOAT32), SOLVERS["adamw"].having(64)
    unrounded = problem.run(method, kernels=engine.kernels(FLOAT32, True), rounds=False)
    assert_same_bits(unrounded[0], problem.run(method)[0])
