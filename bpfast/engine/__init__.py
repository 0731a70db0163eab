"""Picks the compiled kernels for this processor and a precision."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

import numpy as np

from bpfast.engine.platform.cpu import supported_targets
from bpfast.engine.settings import Graph, Objective, Operation, Parameter, Plan, Update

if TYPE_CHECKING:
    from bpfast.engine.interface import Kernels

__all__ = [
    "Graph",
    "Objective",
    "Operation",
    "Parameter",
    "Plan",
    "Update",
    "built_targets",
    "kernels",
    "target",
    "usable_targets",
]

# Each target, with a module that shows it to be built.
TARGETS = {
    "baseline": "baseline_float32",
    "avx2": "avx2_float32",
    "avx512": "avx512_float32",
    "avx512_bf16": "avx512_bfloat16",
}


def built_targets() -> list[str]:
    """The instruction sets that this installation has kernels for, slowest first."""
    return [name for name, module in TARGETS.items() if find_spec(f"{__name__}.{module}")]


def usable_targets() -> list[str]:
    """Those of `built_targets` that this processor can run."""
    return [name for name in built_targets() if name in supported_targets()]


@cache
def target() -> str:
    """The instruction set in use: the one that `BPFAST_TARGET` names, or else the fastest."""
    usable = usable_targets()
    chosen = os.environ.get("BPFAST_TARGET") or usable[-1]
    if chosen not in usable:
        reason = "this processor lacks it" if chosen in TARGETS else "there is no such target"
        raise RuntimeError(
            f"BPFAST_TARGET is {chosen!r}, but {reason}. Unset it, or choose one of {usable}."
        )
    return chosen


@cache
def kernels(dtype: np.dtype, bfloat16: bool = False) -> "Kernels":
    """The module for float32 or float64; if asked, and if there is one, with bfloat16 products."""
    name = f"{target().removesuffix('_bf16')}_{dtype.name}"
    if bfloat16 and name == "avx512_float32":
        name = TARGETS[target()]
    return cast("Kernels", import_module(f"{__name__}.{name}"))
