"""The parts of a network that `torch.nn` has no module for. Importing this needs PyTorch."""

import torch
from torch import nn


class Exp(nn.Module):
    def forward(self, s: torch.Tensor) -> torch.Tensor:
        return s.exp()


class Residual(nn.Sequential):
    """Adds its input to the output of its modules."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)
