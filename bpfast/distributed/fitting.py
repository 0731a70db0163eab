"""From an estimator and Dask arrays to a trainer on the cluster."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from bpfast.data.arrays import mean_weight
from bpfast.data.labels import Labels
from bpfast.distributed import tasks
from bpfast.distributed.tasks import Job
from bpfast.distributed.trainer import Cluster, RemoteTrainer
from bpfast.estimators.autoencoder import SparseAutoencoder
from bpfast.estimators.base import check_lengths
from bpfast.estimators.classifier import MLPClassifier
from bpfast.estimators.mlp import MLP
from bpfast.estimators.scoring import r_squared
from bpfast.estimators.session import Session
from bpfast.extras import require
from bpfast.model.layers import Layers
from bpfast.network import Network
from bpfast.training.flat import flatten
from bpfast.training.objective import Objective

_Model = TypeVar("_Model", bound=MLP | SparseAutoencoder)


def fit(estimator: _Model, X: Any, y: Any = None, sample_weight: Any = None) -> _Model:
    """Train on Dask arrays, on the current `distributed.Client`.

    Chunks stay on their workers, and only parameters and gradients travel. L-BFGS gives the local
    fit's model, up to rounding. SGD and Adam train on each chunk and average. The result depends
    on the chunks, and not on the workers.

    Parameters
    ----------
    estimator : MLPClassifier, MLPRegressor or SparseAutoencoder
        Early stopping holds out a share of each chunk, and takes `scoring` None or "loss".
    X : dask.array.Array of shape (n_samples, n_features)
    y, sample_weight : dask.array.Array or array-like, optional
        They are cut into chunks like X's rows.

    Returns
    -------
    estimator

    Examples
    --------
    >>> import bpfast, dask.array as da
    >>> from distributed import Client
    >>> X = da.linspace(-1, 1, 100, chunks=50)[:, None]
    >>> with Client(processes=False, dashboard_address="127.0.0.1:0"):
    ...     model = bpfast.distributed.fit(bpfast.MLPClassifier(solver="lbfgs"), X, X[:, 0] > 0)
    >>> model.predict([[0.5]])
    array([ True])
    """
    if not isinstance(estimator, MLP | SparseAutoencoder):
        raise ValueError(
            f"estimator must be bpfast's MLPClassifier, MLPRegressor or SparseAutoencoder, but it "
            f"is a {type(estimator).__module__}.{type(estimator).__name__}."
        )
    if isinstance(estimator, MLP):
        if y is None:
            raise ValueError(f"{type(estimator).__name__} needs y, but y is None.")
        estimator._transact(_fit_mlp, X, y, sample_weight)
    elif sample_weight is not None:
        raise ValueError("SparseAutoencoder takes no sample_weight.")
    else:
        estimator._transact(_fit_autoencoder, X)
    return estimator


def _place(X: Any, y: Any, sample_weight: Any) -> Cluster:
    """Compute the chunks, and keep them on the workers."""
    da, distributed = require("dask.array", "dask"), require("distributed", "dask")
    if not isinstance(X, da.Array) or X.ndim != 2:
        raise ValueError(f"X must be a Dask array of 2 dimensions, but it is {X!r}.")
    client, arrays = distributed.get_client(), {"X": X, "y": y, "sample_weight": sample_weight}
    blocks: list[Any] = []
    for name, values in arrays.items():
        if values is None:
            blocks.append([None] * len(blocks[0]))
            continue
        array = values if isinstance(values, da.Array) else da.from_array(np.asarray(values), -1)
        if math.isnan(array.size):
            array = array[:].compute_chunk_sizes()
        X = array if name == "X" else X
        check_lengths(X, array, name)
        if not array.size:
            raise ValueError(f"{name} is empty: its shape is {array.shape}.")
        blocks.append(array.rechunk((X.chunks[0], *array.shape[1:])).to_delayed().ravel())
    make, counts = require("dask", "dask").delayed(tasks.make_chunk), X.chunks[0]
    chunks = [make(*parts) for *parts, count in zip(*blocks, counts, strict=True) if count]
    return Cluster(client, client.compute(chunks), [count for count in counts if count])


def _blank_rows(X: Any, rows: int) -> np.ndarray:
    return np.broadcast_to(np.zeros((), X.dtype), (rows, X.shape[1]))


def _job(template: Any, network: Network, dtype: np.dtype, objective: Objective) -> Job:
    settings = (network.activation, network.output_activation, network.precision, network.n_threads)
    return Job(template, Layers([], [], *settings), network.layer_sizes, dtype, objective)


def _template(estimator: Any, **changes: Any) -> Any:
    """The parameters and the labels, without the network or what may not travel."""
    template = type(estimator)(
        **estimator.get_params(deep=False) | changes | {"random_state": None}
    )
    known = ("classes_", "_multilabel", "n_outputs_")
    template.__dict__.update(
        {name: vars(estimator)[name] for name in known if name in vars(estimator)}
    )
    return template


def _fit_autoencoder(estimator: SparseAutoencoder, X: Any) -> None:
    estimator._check_parameters()
    cluster = _place(X, None, None)

    def remote(network: Network) -> RemoteTrainer:
        job = _job(_template(estimator), network, network.weights[0].dtype, estimator._objective())
        return RemoteTrainer(cluster, network, job, estimator._solver(sum(cluster.counts)))

    estimator._learn(estimator._table(_blank_rows(X, 1), reset=True), None, remote)


def _fit_mlp(estimator: MLP, X: Any, y: Any, sample_weight: Any) -> None:
    start = perf_counter()
    fresh = estimator._starts_afresh(incremental=False)
    if estimator.early_stopping and estimator.scoring not in (None, "loss"):
        raise ValueError(
            f"On a cluster, scoring must be None or 'loss', not {estimator.scoring!r}."
        )
    cluster = _place(X, y, sample_weight)
    changes: dict[str, Any] = {"scoring": None}
    # A few rows that show the form of the data take the estimator through its usual set-up.
    shape = np.shape(y)[1:] if np.shape(y)[1:] != (1,) else ()
    sample = np.eye(2, shape[0], dtype=int) if shape else np.zeros(1)
    if isinstance(estimator, MLPClassifier) and not shape:
        found = cluster.client.gather(cluster.each(tasks.class_totals))
        labels, totals = map(np.concatenate, zip(*found, strict=True))
        sample, codes = np.unique(labels, return_inverse=True)
        if estimator.class_weight is not None:
            weights = Labels(codes, len(sample)).class_weights(
                estimator.class_weight, sample, totals
            )
            changes["class_weight"] = dict(zip(sample, weights, strict=True))
    elif getattr(estimator, "class_weight", None) == "balanced":
        raise ValueError("On a cluster, class_weight='balanced' needs one label a row.")
    table = estimator._table(_blank_rows(X, len(sample)), reset=fresh)
    sample = estimator._learn_targets(sample, fresh, False, None)
    dtype = estimator._dtype(table, fresh)
    network = estimator._network_for(
        table, estimator._examples(table, sample, None, dtype)[1], fresh
    )
    network.dtype, estimator._stream = dtype, None

    job = _job(_template(estimator, **changes), network, dtype, estimator._loss())
    score = None
    if estimator.early_stopping:
        cluster, validation = _hold_out(cluster, estimator.validation_fraction)
        score = _scorer(validation, network, job, estimator.scoring)
    rows, solver = sum(cluster.counts), estimator._solver(sum(cluster.counts))
    mean = mean_weight(
        sum(cluster.client.gather(cluster.each(tasks.weight_sum, cluster.share(job)))), rows
    )
    # alpha is divided by a whole batch's rows, however the chunks share them.
    decay = estimator.alpha / mean / min(solver.batch_size or rows, rows)
    objective = job.objective._replace(
        mean_weight=mean, weight_decay=decay, dropout=estimator.dropout
    )
    trainer = RemoteTrainer(cluster, network, job._replace(objective=objective), solver)
    trainer.deadline = start + (estimator.max_time or math.inf)
    Session(estimator, trainer, score, incremental=False).run((None, None, None))


def _hold_out(cluster: Cluster, fraction: float) -> tuple[Cluster, Cluster]:
    """Training and validation rows. They depend only on the chunks, so a warm fit keeps them."""
    held = [min(math.ceil(fraction * count), count - 1) for count in cluster.counts]
    if sum(held) < 2:
        raise ValueError(
            "The validation set is too small: it needs 2 rows. Raise validation_fraction."
        )
    parts = list(enumerate(zip(cluster.chunks, held, strict=True)))
    training = [
        cluster.submit(tasks.split, chunk, count, seed, False) for seed, (chunk, count) in parts
    ]
    validation = [
        cluster.submit(tasks.split, chunk, count, seed, True)
        for seed, (chunk, count) in parts
        if count
    ]
    left = [whole - count for whole, count in zip(cluster.counts, held, strict=True)]
    return Cluster(cluster.client, training, left), Cluster(
        cluster.client, validation, [c for c in held if c]
    )


def _scorer(
    validation: Cluster, network: Network, job: Job, scoring: str | None
) -> Callable[[], float]:
    shared_job, work = validation.share(job), tasks.loss_sum if scoring else tasks.score_sums

    def score() -> float:
        point = validation.share(flatten((network.weights, network.biases)))
        parts = np.array(validation.client.gather(validation.each(work, shared_job, point)))
        if parts.ndim == 2:
            return float((-1 if scoring else 1) * parts[:, 0].sum() / parts[:, 1].sum())
        errors, weights, means, spreads = parts.swapaxes(0, 1)
        mean = np.average(means, axis=0, weights=weights)
        spread = (weights * (spreads + (means - mean) ** 2)).sum(axis=0)
        return r_squared(errors.sum(axis=0), spread)

    return score
