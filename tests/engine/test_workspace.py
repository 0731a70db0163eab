"""A workspace's arrays, its solver's transactions, and its watch on divergence."""

import threading

import numpy as np
import pytest
from problems import SOLVERS, Problem, assert_same_bits, finish_epoch

from bpfast.engine import Plan, Update
from bpfast.engine.platform.team import Team

WITH_MOMENTS = [name for name in SOLVERS if name != "sgd"]


@pytest.fixture
def problem(dtype):
    return Problem.draw((40, 150, 2), 64, dtype, norm=True)


def flat_state(workspace):
    steps, moments = workspace.committed_state()
    return [steps, *(array for arrays in moments for array in arrays)]


@pytest.mark.parametrize("rule", SOLVERS)
@pytest.mark.parametrize("commits", [0, 1, 2])
def test_a_failed_epoch_leaves_the_committed_state_whole(target, problem, rule, commits):
    method = SOLVERS[rule].having(32)
    workspace = problem.workspace(method, 2)
    for _ in range(commits):
        finish_epoch(workspace, [2])
        workspace.commit()
    weights, state = problem.stored(workspace.store), flat_state(workspace)
    workspace.configure(problem.objective._replace(weight_decay=np.nan))
    finish_epoch(workspace, [2])
    assert not workspace.is_finite()
    assert_same_bits(flat_state(workspace), state)
    workspace.load_state(*workspace.committed_state())
    workspace.load(weights)
    workspace.configure(problem.objective)
    assert workspace.is_finite()
    assert workspace.steps == 2 * commits
    finish_epoch(workspace, [2])
    assert_same_bits(problem.stored(workspace.store), problem.run(method, commits + 1)[0])


@pytest.mark.parametrize("rule", SOLVERS)
def test_a_copied_state_resumes_in_another_workspace(problem, rule):
    method = SOLVERS[rule].having(16, average=0.9)
    first, second = problem.workspace(method), problem.workspace(method)
    finish_epoch(first)
    first.commit()
    first.commit()
    second.load(problem.stored(first.store))
    second.load_state(*first.committed_state())
    second.load_average(problem.stored(first.store_average))
    finish_epoch(second)
    assert_same_bits(problem.stored(second.store_average), problem.run(method, 2)[0])


def test_the_running_mean_starts_anew_after_a_load(problem):
    workspace = problem.workspace(SOLVERS["sgd"].having(average=0.9))
    finish_epoch(workspace)
    workspace.load(problem.arrays)
    assert_same_bits(problem.stored(workspace.store_average), problem.arrays)
    finish_epoch(workspace)
    assert_same_bits(problem.stored(workspace.store_average), problem.stored(workspace.store))


def test_the_committed_state_can_be_read_while_another_thread_trains(problem):
    workspace = problem.workspace(SOLVERS["adam"].having(1))
    finish_epoch(workspace)
    workspace.commit()
    state = flat_state(workspace)
    trainer = threading.Thread(target=lambda: [finish_epoch(workspace) for _ in range(50)])
    trainer.start()
    while trainer.is_alive():
        assert_same_bits(flat_state(workspace), state)
    assert workspace.steps == 51 * 64


def test_the_schedule_counts_from_its_first_step(problem):
    method = SOLVERS["sgd"].having(8, warmup_steps=3, cosine_steps=7)
    workspace = problem.workspace(method.having(first_step=100))
    workspace.steps = 100
    finish_epoch(workspace)
    assert_same_bits(problem.stored(workspace.store), problem.run(method)[0])


def test_an_infinite_second_moment_is_divergence(target):
    problem = Problem.draw((5, 3), 8, np.float32, output="identity", loss="linear")
    problem.T *= 1e25
    workspace = problem.workspace(SOLVERS["adam"])
    finish_epoch(workspace)
    assert all(np.isfinite(array).all() for array in problem.stored(workspace.store))
    assert not workspace.is_finite()


@pytest.mark.parametrize("rule", WITH_MOMENTS)
def test_loaded_moments_that_are_not_finite_show(problem, rule):
    workspace = problem.workspace(SOLVERS[rule])
    steps, moments = workspace.committed_state()
    moments[-1][1][-1, -1] = np.inf
    workspace.load_state(steps, moments)
    assert not workspace.is_finite()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 137, -1])
def test_load_finds_any_value_that_is_not_finite(target, problem, value, place):
    workspace = problem.workspace(SOLVERS["adam"])
    for array in problem.arrays:
        array.flat[place % array.size] = value
        assert not workspace.load(problem.arrays)
        assert not workspace.is_finite()
        array.flat[place % array.size] = 0
        assert workspace.load(problem.arrays)
        assert workspace.is_finite()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda array: array[1:],
        lambda array: array[::-1],
        lambda array: array[None],
        lambda array: array.astype(np.float16),
        lambda array: array.astype(array.dtype.newbyteorder()),
        list,
    ],
)
def test_one_wrong_array_is_refused_before_any_is_copied(problem, spoil):
    workspace, zeros = problem.workspace("loss"), [0 * array for array in problem.arrays]
    for method in (workspace.load, workspace.store):
        with pytest.raises(ValueError, match=r"shifts\.0 must be a C-contiguous"):
            method([*zeros[:-1], spoil(zeros[-1])])
    assert not any(array.any() for array in zeros)
    assert_same_bits(problem.stored(workspace.store), problem.arrays)


def test_a_read_only_array_is_not_stored_into(problem):
    problem.arrays[-1].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        problem.workspace("loss").store(problem.arrays)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"goal": "evaluate"}, "no goal 'evaluate'"),
        ({"rule": "lion"}, "no rule 'lion'"),
        ({"goal": "gradient"}, "takes no rule"),
        ({"batch_size": 0}, "not a valid plan"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(problem, fields, message):
    with pytest.raises(ValueError, match=message):
        problem.kernels.Workspace(Plan(problem.graph, "update", "sgd")._replace(**fields))


@pytest.mark.parametrize("option", ["clip_norm", "average"])
def test_an_option_that_was_not_planned_is_refused(problem, option):
    with pytest.raises(ValueError, match=f"{option} needs a plan"):
        problem.workspace(SOLVERS["sgd"]).set_update(Update(**{option: 0.5}))


def test_a_team_may_be_closed_twice_and_used_again(problem):
    workspace, team = problem.workspace("loss", 2), Team(2)
    for _ in range(2):
        workspace.rewind()
        assert workspace.advance(64, team, 2) == 64
        team.close()
        team.close()
