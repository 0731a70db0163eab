"""The modern MLP's operations and its update against PyTorch's, in float64."""

import numpy as np
import pytest
from problems import Method, Problem

from bpfast.engine import Update

torch = pytest.importorskip("torch")
F = torch.nn.functional


def torch_loss(problem, tensors, rows):
    values = [torch.tensor(problem.X[rows])]
    for kind, inputs, places, function in problem.graph.operations[:-1]:
        x, parameters = values[inputs[0]], [tensors[place] for place in places]
        if kind == "dense":
            values.append(F.linear(x, parameters[0].T, parameters[1]))
        elif kind == "norm":
            values.append(F.layer_norm(x, x.shape[1:], *parameters))
        else:
            values.append(x + values[inputs[1]] if kind == "add" else getattr(F, function)(x))
    targets = torch.tensor(problem.T[rows])
    return F.cross_entropy(values[-1], targets, label_smoothing=problem.objective.label_smoothing)


def torch_training(problem, method, epochs):
    update, tensors = method.update, [torch.nn.Parameter(torch.tensor(a)) for a in problem.arrays]
    groups = [
        {"params": [tensor], "weight_decay": update.decoupled_decay * parameter.decay_factor}
        for tensor, parameter in zip(tensors, problem.graph.parameters, strict=True)
    ]
    optimizer = torch.optim.AdamW(
        groups, update.learning_rate, (update.momentum, update.beta_2), update.epsilon
    )
    if update.cosine_steps:
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, update.cosine_steps)
    model, swa = torch.nn.ParameterList(tensors), torch.optim.swa_utils
    mean = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(update.average))
    for start in [*range(0, len(problem.X), method.batch_size)] * epochs:
        optimizer.zero_grad()
        torch_loss(problem, tensors, slice(start, start + method.batch_size)).backward()
        if update.clip_norm:
            torch.nn.utils.clip_grad_norm_(tensors, update.clip_norm)
        optimizer.step()
        mean.update_parameters(model)
        if update.cosine_steps:
            schedule.step()
    return [tensor.detach().numpy() for tensor in mean.parameters()]


@pytest.mark.parametrize("hidden", ["gelu", "silu", "relu"])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 0.3}, {"clip_norm": 0.3, "average": 0.9, "cosine_steps": 25}]
)
def test_several_epochs_of_adamw_are_pytorchs(hidden, norm, options):
    problem = Problem.draw(
        (11, 24, 24, 24, 5), 75, np.float64, hidden, norm=norm, residual=True, label_smoothing=0.1
    )
    method = Method("adamw", Update(0.01, 0.9, decoupled_decay=0.1, **options), 16)
    expected = torch_training(problem, method, 5)
    for ours, theirs in zip(problem.run(method, 5, [2])[0], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9)
