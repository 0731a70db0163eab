"""How fast each peer multiplies large matrices, which shows the instruction set that it uses."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.peers.with_runtimes import RUNTIMES
from benchmarks.report import Table
from benchmarks.timing import isolated, peak, per_call

SIZE = 1536


def rate(peer: str) -> float:
    """Floating-point operations a second."""
    A = np.random.default_rng(0).normal(size=(SIZE, SIZE)).astype(np.float32)
    if peer == "sklearn":
        multiply = partial(np.matmul, A, A)
    elif peer == "torch":
        import torch

        multiply = partial(torch.mm, torch.from_numpy(A), torch.from_numpy(A))
    elif peer == "jax":
        import jax

        compiled, B = jax.jit(jax.numpy.matmul), jax.device_put(A)
        multiply = lambda: compiled(B, B).block_until_ready()  # noqa: E731
    else:
        import bpfast

        layer = bpfast.Network((SIZE, SIZE), output_activation="identity", precision="float32")
        multiply = RUNTIMES[peer](bpfast.to_onnx(layer).SerializeToString(), A)
    return 2 * SIZE**3 / per_call(multiply)


def run(options: Namespace) -> Iterator[Table]:
    """Each peer's large product. Under --avx2, one far above the peak is not held to AVX2."""
    table, most = Table("A large product in float32"), isolated(peak, "float32")
    for peer in (*options.peers, *RUNTIMES):
        reached = isolated(rate, peer)
        table.add({"case": peer, "GFLOP/s": reached / 1e9, "of peak": f"{reached / most:.0%}"})
    yield table
