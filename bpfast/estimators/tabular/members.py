"""The recipe that trains one member of a tabular ensemble."""

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState

from bpfast.data.arrays import Array
from bpfast.estimators.stages import Stages
from bpfast.model.initialization import uniform
from bpfast.network import Network
from bpfast.training.objective import Examples, Objective
from bpfast.training.solver import Solver
from bpfast.training.stopping import Checkpoint, warm_cosine
from bpfast.training.trainer import Trainer

START = uniform(lambda fan_in, _: 1 / math.sqrt(fan_in))
# A member trains in this many rounds, and is scored after each.
ROUNDS = 40
_ADAM = Solver("adam", 0.01, momentum=0.9, beta_2=0.95, decoupled_decay=0.2)
_BATCH = 256
_WARM_UP = 0.05
# The usual number of steps, kept between the two numbers of epochs.
_STEPS, _LEAST_EPOCHS, _MOST_EPOCHS = 2000, 12, 300


class Lesson(NamedTuple):
    """What one member learns from."""

    examples: Examples  # with the training rows
    objective: Objective
    score: Callable[[], float] | None  # of the network on the validation rows
    effort: float
    deadline: float


def _rounds(rows: Array, size: int, random: RandomState) -> Iterator[Array]:
    """Endless shuffled epochs, cut into pieces of `size` rows."""
    waiting = rows[:0]
    while True:
        epochs = max(0, math.ceil((size - len(waiting)) / len(rows)))
        waiting = np.concatenate([waiting, *(random.permutation(rows) for _ in range(epochs))])
        yield waiting[:size]
        waiting = waiting[size:]


def train_member(network: Network, lesson: Lesson, stages: Stages) -> None:
    """Train in place, and end on the weights that scored best."""
    rows, state = lesson.examples.rows, network.state
    assert rows is not None
    batch = min(_BATCH, len(rows))
    epoch = len(rows) / batch
    steps = lesson.effort * min(max(_STEPS, _LEAST_EPOCHS * epoch), _MOST_EPOCHS * epoch)
    steps = math.ceil(steps / ROUNDS)
    rounds = _rounds(rows, steps * batch, state.random)
    order, factors = np.zeros(steps * batch, np.intp), np.zeros(steps * ROUNDS)
    solver = _ADAM._replace(batch_size=batch, rate_factors=factors)
    examples = lesson.examples._replace(rows=order)
    trainer = Trainer(
        network, network.weights[0].dtype, examples, lesson.objective, solver, state, ROUNDS
    )
    trainer.deadline, start = lesson.deadline, perf_counter()
    checkpoint = None if lesson.score is None else Checkpoint(trainer, lesson.score)

    def plan_round() -> None:
        # Short of time, the rate follows the clock, so that it still ends near zero.
        done = len(network.loss_curve)
        progress = done / ROUNDS
        if done:
            progress = max(progress, (perf_counter() - start) / max(lesson.deadline - start, 1e-9))
        if done < ROUNDS:
            order[:] = next(rounds)
            within = (np.arange(steps) + 0.5) / (steps * ROUNDS)
            factors[done * steps : (done + 1) * steps] = warm_cosine(progress + within, _WARM_UP)

    def end_round(loss: float) -> None:
        network.loss_curve.append(loss)
        if checkpoint is not None:
            checkpoint.take()
        plan_round()

    plan_round()
    stages.fit(trainer, ROUNDS, [end_round])
    if checkpoint is not None:
        checkpoint.restore()
    state.forget_solver()
