"""The recipe that trains one member of a tabular ensemble."""

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState

from bpfast.data.arrays import Array
from bpfast.engine import Objective, Update
from bpfast.model.initialization import uniform
from bpfast.network import Network
from bpfast.training.examples import Examples
from bpfast.training.job import FitJob
from bpfast.training.loop import Fit, Watcher
from bpfast.training.solver import Solver
from bpfast.training.trainer import Trainer

START = uniform(lambda fan_in, _: 1 / math.sqrt(fan_in))
# A member trains in this many rounds, and is scored after each.
ROUNDS = 40
_ADAM = Update(0.01, momentum=0.9, beta_2=0.95, decoupled_decay=0.2)
_BATCH = 256
_WARM_UP = 0.05
# The usual number of steps, kept between the two numbers of epochs.
_STEPS, _LEAST_EPOCHS, _MOST_EPOCHS = 2000, 12, 300


class Member(NamedTuple):
    """One member, and what it learns from."""

    network: Network
    examples: Examples  # with the training rows
    objective: Objective
    score: Callable[[Any], float] | None  # on the validation rows


class Schedule(NamedTuple):
    """How long a member trains."""

    rounds: int
    steps: int  # in each round
    deadline: float = math.inf


def usual_schedule(rows: int, effort: float) -> Schedule:
    epoch = rows / min(_BATCH, rows)
    steps = effort * min(max(_STEPS, _LEAST_EPOCHS * epoch), _MOST_EPOCHS * epoch)
    return Schedule(ROUNDS, math.ceil(steps / ROUNDS))


def _rounds(rows: Array, size: int, random: RandomState) -> Iterator[Array]:
    """Endless shuffled epochs, cut into pieces of `size` rows."""
    waiting = rows[:0]
    while True:
        epochs = max(0, math.ceil((size - len(waiting)) / len(rows)))
        waiting = np.concatenate([waiting, *(random.permutation(rows) for _ in range(epochs))])
        yield waiting[:size]
        waiting = waiting[size:]


def job_for(member: Member, schedule: Schedule) -> tuple[FitJob, Watcher]:
    """A member's training, and the watcher that fits its schedule to the time."""
    network, rows = member.network, member.examples.rows
    assert rows is not None
    batch = min(_BATCH, len(rows))
    rounds, steps, deadline = schedule
    update = _ADAM._replace(warmup_steps=_WARM_UP * steps * rounds, cosine_steps=steps * rounds)
    job = FitJob(
        network,
        network.weights[0].dtype,
        member.examples._replace(rows=np.resize(rows, steps * batch)),
        member.objective,
        Solver("adam", update, batch),
        rounds,
        Trainer,
        deadline,
        member.score,
        orders=_rounds(rows, steps * batch, network.state.random),
        keeps="nothing",
    )
    start = perf_counter()

    def follow_the_clock(fit: Fit) -> None:
        # Short of time, the rate skips ahead, so that it still ends near zero.
        spent = (perf_counter() - start) / max(deadline - start, 1e-9)
        ahead = max(0, spent * rounds - fit.history.epochs) * steps
        fit.trainer.set_update(update._replace(first_step=-ahead))

    return job, follow_the_clock
