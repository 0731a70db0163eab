"""An estimator's own fit, on rows that lie on a cluster."""

from typing import Any, TypeVar

from bpfast.distributed.cluster import Cluster
from bpfast.distributed.dataset import ClusterDataset
from bpfast.estimators.autoencoder import SparseAutoencoder
from bpfast.estimators.mlp import MLP

_Model = TypeVar("_Model", bound=MLP | SparseAutoencoder)


def fit(estimator: _Model, X: Any, y: Any = None, sample_weight: Any = None) -> _Model:
    """Train on Dask arrays, on the current `distributed.Client`.

    The rows stay on the cluster. L-BFGS and BFGS give the local fit's model, up to rounding. For
    the other solvers the rows are shuffled once, and up to four workers train side by side, where
    the job is large enough to gain. The result does not depend on the workers.

    Parameters
    ----------
    estimator : MLPClassifier, MLPRegressor or SparseAutoencoder
        Early stopping takes `scoring` None or "loss".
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
    >>> here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    >>> with Client(processes=False, protocol="tcp://", **here):
    ...     model = bpfast.distributed.fit(bpfast.MLPClassifier(solver="lbfgs"), X, X[:, 0] > 0)
    >>> model.predict([[0.5]])
    array([ True])
    """
    if not isinstance(estimator, MLP | SparseAutoencoder):
        raise ValueError(
            f"estimator must be bpfast's MLPClassifier, MLPRegressor or SparseAutoencoder, but it "
            f"is a {type(estimator).__module__}.{type(estimator).__name__}."
        )
    if isinstance(estimator, SparseAutoencoder):
        if sample_weight is not None:
            raise ValueError("SparseAutoencoder takes no sample_weight.")
        y = None
    with Cluster() as cluster:
        estimator.fit_dataset(ClusterDataset(cluster, X, y, sample_weight))
    return estimator
