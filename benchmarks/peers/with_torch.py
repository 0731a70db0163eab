"""PyTorch with its fused optimisers. Only the training loop is timed."""

from pathlib import Path

import numpy as np

from benchmarks.cases import ALPHA, Case
from benchmarks.peers import start
from benchmarks.timing import best_of


def train(case: Case, folder: Path | None, precision: str) -> tuple[float, float]:
    import torch
    from torch.nn import functional

    torch.set_flush_denormal(True)
    _, X, y = case.load(folder, precision)
    inputs, targets, batches = map(torch.from_numpy, (X, y, start.batches(case)))
    activate = {"relu": torch.relu, "tanh": torch.tanh, "logistic": torch.sigmoid}[case.activation]

    def run() -> tuple[float, float]:
        layers = [
            [torch.tensor(a, requires_grad=True) for a in p] for p in start.weights(case, X.dtype)
        ]
        groups = [
            {"params": [w for w, _ in layers], "weight_decay": ALPHA / case.batch},
            {"params": [b for _, b in layers]},
        ]
        optimiser = (
            torch.optim.Adam(groups, lr=1e-3, fused=True)
            if case.solver == "adam"
            else torch.optim.SGD(groups, lr=1e-3, momentum=0.9, nesterov=True, fused=True)
        )

        def step(rows: torch.Tensor) -> torch.Tensor:
            h = inputs.index_select(0, rows)
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                for number, (w, b) in enumerate(layers):
                    h = torch.addmm(b, activate(h) if number else h, w)
                t = targets.index_select(0, rows)
                regresses = case.sizes[-1] == 1
                loss = (
                    functional.mse_loss(h[:, 0], t) / 2
                    if regresses
                    else functional.cross_entropy(h, t)
                )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            return loss.detach()

        seconds, losses = best_of(lambda: [step(rows) for rows in batches], 1)
        return seconds, start.last_epoch(case, np.array([float(loss) for loss in losses]))

    return min(run(), run())
