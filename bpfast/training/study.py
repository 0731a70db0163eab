"""Passes that move no weight: error signals, gradients and Jacobians.

They are called in tight loops on few rows, so each kind keeps its workspace for the next call.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from bpfast.data.arrays import Array, finite_source, is_sparse
from bpfast.engine import Objective
from bpfast.engine.rows import source as sources
from bpfast.model.graph import Architecture, empty_parameters, graph_of, parameter_count
from bpfast.model.layers import Binding
from bpfast.training.examples import Examples, check_width
from bpfast.training.state import Trainable
from bpfast.training.sweep import Sweep, Task

# E = −t·y, whose error signals are t times the outputs' derivatives.
LINEAR = Objective("linear", reduction="sum")
# Error signals are worked out for so many rows at once.
_SIGNALS = Task("signals", batch_size=256)
_GRADIENT, _BACKWARD = Task("gradient"), Task("backward")
# A model with more parameters than this keeps no workspace, each of which is a few copies of it.
_MOST_KEPT = 1 << 22
# Values in each piece of a Jacobian that is worked out at once: bounds the temporaries.
_PIECE = 1 << 20


@lru_cache
def _layout(architecture: Architecture) -> tuple[list[tuple[int, int]], bool]:
    """The buffer and the width of each layer's sums, and whether workspaces are kept."""
    graph = graph_of(architecture)
    sums = [each.inputs[0] for each in graph.operations if each.kind == "activation"]
    widths = list(zip(sums, architecture.layer_sizes[1:], strict=True))
    return widths, parameter_count(graph) <= _MOST_KEPT


def _run(
    model: Trainable,
    binding: Binding,
    examples: Examples,
    objective: Objective,
    task: Task,
    signals: dict[int, Array],
) -> tuple[float, list[Array]]:
    """Fills `signals`, by buffer. Returns the loss and, if the task has one, the gradient."""
    kept = vars(model).setdefault("sweeps", {})
    sweep = Sweep.prepare(
        model, binding, examples, objective, task, None, kept.pop(task.goal, None)
    )
    try:
        loss, gradient = sweep.error_signals(signals) if signals else sweep.run(), []
    finally:
        sweep.close()
    if task is not _SIGNALS:
        gradient = empty_parameters(sweep.plan.graph, binding.dtype)
        sweep.workspace.store_gradient(gradient)
    if _layout(binding.architecture)[1]:
        kept[task.goal] = sweep
    finite = task is not _GRADIENT or math.isfinite(loss)
    if not (finite and sweep.kernels.are_finite([*signals.values(), *gradient])):
        what = "error signals" if task is _SIGNALS else "loss and gradient"
        raise ValueError(f"The {what} overflow. Scale X and T down, or use float64.")
    return loss, gradient


def error_signals(
    model: Trainable, binding: Binding, examples: Examples, objective: Objective
) -> list[Array]:
    """−∂E/∂s for each layer. The objective sums over the rows."""
    rows, dtype = examples.inputs.shape[0], binding.dtype
    widths = _layout(binding.architecture)[0]
    signals = {buffer: np.empty((rows, width), dtype) for buffer, width in widths}
    _run(model, binding, examples, objective, _SIGNALS, signals)
    return list(signals.values())


def loss_and_gradient(
    model: Trainable, binding: Binding, examples: Examples, objective: Objective
) -> tuple[float, list[Array]]:
    return _run(model, binding, examples, objective, _GRADIENT, {})


def backward(model: Trainable, binding: Binding, examples: Examples) -> tuple[list[Array], Array]:
    """The gradient of Σ t·y for each parameter, and for the inputs. `examples` hold −t."""
    signals = np.empty(examples.inputs.shape, binding.dtype)
    gradient = _run(model, binding, examples, LINEAR, _BACKWARD, {0: signals})[1]
    return gradient, np.negative(signals, out=signals)


def dense_rows(table: Any) -> Array:
    """For the calls whose result is as large as that, whatever X is."""
    return table if type(table) is np.ndarray or not is_sparse(table) else table.toarray()


def input_gradient(
    model: Trainable, binding: Binding, rows: Array, outputs: Array, copies: int = 1
) -> Array:
    """For each row, the gradient of the output that it has the number of."""
    check_width(binding, rows)
    chosen = sources.labels(outputs, binding.architecture.layer_sizes[-1])
    examples = Examples(finite_source(rows, "X", binding.dtype), chosen, None, None, None, copies)
    signals = np.empty(rows.shape, binding.dtype)
    _run(model, binding, examples, LINEAR, _SIGNALS, {0: signals})
    return signals


def jacobian(model: Trainable, binding: Binding, rows: Array) -> Array:
    """Each row goes back through the layers once for each output."""
    outputs, (height, width) = binding.architecture.layer_sizes[-1], rows.shape
    step = max(1, _PIECE // (outputs * width))
    finite_source(rows, "X", binding.dtype)
    if height <= step:
        numbers = np.arange(outputs, dtype=np.int32)[None].repeat(height, axis=0).ravel()
        slopes = input_gradient(model, binding, rows.repeat(outputs, axis=0), numbers, outputs)
        return slopes.reshape(height, outputs, width)
    result = np.empty((height, outputs, width), binding.dtype)
    for start in range(0, height, step):
        result[start : start + step] = jacobian(model, binding, rows[start : start + step])
    return result
