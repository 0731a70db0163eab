"""Early stopping's score, from sums over the validation rows of each chunk."""

from typing import Any

import numpy as np

from bpfast.data.arrays import Array, is_sparse
from bpfast.data.coding import NumberCoding
from bpfast.data.scores import r_squared
from bpfast.distributed.chunks import Chunk, ClusterExamples
from bpfast.estimators.holdout import HoldOut, Validation, scorer_for
from bpfast.network import Network


def cluster_scorer(request: HoldOut, rows: ClusterExamples) -> Validation:
    """A function that scores a network on these rows, as `scorer_for`'s does on local ones."""
    cluster = rows.cluster
    chunks = [chunk for chunk, size in zip(rows.chunks, rows.sizes, strict=True) if size.weight]
    weights = [size.weight for size in rows.sizes if size.weight]
    if not chunks:
        raise ValueError("The validation rows' sample weights are all zero.")
    # The workers need neither the model's history nor the estimator.
    changes: dict[str, Any] = {"state": None, "estimator_with": None, "coding": rows.coding}
    shared = cluster.share(request._replace(**changes))

    def score(network: Network) -> float:
        arguments = {"request": shared, "network": cluster.share(network.still())}
        if request.scoring is not None or not isinstance(request.coding, NumberCoding):
            scores = cluster.gather(cluster.map(_mean_score, chunks, **arguments))
            return float(np.average(scores, weights=weights))
        parts = np.array(cluster.gather(cluster.map(_squares, chunks, **arguments)))
        errors, means, variances = parts.swapaxes(0, 1)
        mean = np.average(means, axis=0, weights=weights)
        return r_squared(weights @ errors, weights @ (variances + (means - mean) ** 2))

    return score


def _mean_score(chunk: Chunk, request: HoldOut, network: Network) -> float:
    """A score that is a weighted mean over the rows: the accuracy, or minus the loss."""
    targets = chunk.targets(request.coding, request.dtype)
    return scorer_for(request, None, chunk.table(), targets)(network)


def _squares(chunk: Chunk, request: HoldOut, network: Network) -> Array:
    """For each output: the mean squared error, and y's mean and variance."""
    truth = np.asarray(chunk.y.toarray() if is_sparse(chunk.y) else chunk.y, np.float64)
    mean = np.average(truth, axis=0, weights=chunk.weights)
    with np.errstate(over="ignore", invalid="ignore"):
        error, variance = (
            np.average((truth - guess) ** 2, axis=0, weights=chunk.weights)
            for guess in (network.propagate(chunk.table()), mean)
        )
    return np.array([error, mean, variance])
