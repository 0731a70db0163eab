"""MLPRegressor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from bpfast import catalog, rules
from bpfast.data.arrays import Array, as_table, is_sparse
from bpfast.data.coding import NumberCoding
from bpfast.engine import Objective
from bpfast.estimators import docstrings
from bpfast.estimators.base import is_stochastic
from bpfast.estimators.datasets import Dataset
from bpfast.estimators.mlp import MLP
from bpfast.network import Network


@docstrings.fill
class MLPRegressor(RegressorMixin, MLP, kind="MLPRegressor", public=True):
    """A multilayer perceptron for one or several numeric targets.

    It stands in for scikit-learn's class of the same name, and gives the same model from the same
    `random_state`, up to rounding.

    Parameters
    ----------
    loss : str, default="squared_error"
        "squared_error" (half of it), "absolute_error", "huber", "quantile", or "poisson", which
        needs y >= 0 and predicts through exp.
    {parameters}
    huber_delta : float, default=1.0
        The error at which the Huber loss turns from quadratic to linear.
    quantile : float, default=0.5
        The quantile that the quantile loss estimates.
    {additions}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from bpfast import MLPRegressor
    >>> model = MLPRegressor(solver="lbfgs", random_state=0).fit([[0], [1], [2]], [1, 3, 5])
    >>> model.predict([[1]]).round(1)
    array([3.])
    """

    _rules: ClassVar[Mapping[str, rules.Rule]] = {
        **MLP._rules,
        "loss": rules.one_of(
            *(name for name, row in catalog.LOSSES.items() if row.targets != "probabilities")
        ),
        "huber_delta": rules.POSITIVE,
        "quantile": rules.OPEN_FRACTION,
    }
    _numeric_targets = True
    loss: str
    huber_delta: float
    quantile: float

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: int | RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        huber_delta: float = 1.0,
        quantile: float = 0.5,
        scoring: str | Callable[..., float] | None = None,
        dropout: float = 0.0,
        max_time: float | None = None,
        precision: str = "auto",
        n_threads: int | None = None,
        layer_norm: bool = False,
        residual: bool = False,
        weight_decay: float = 0.0,
        warmup: float = 0.0,
        clip_norm: float | None = None,
        average: float | None = None,
    ) -> None:
        self._keep(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    @available_if(is_stochastic)
    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train for one epoch on these rows, going on from the last call.

        Parameters
        ----------
        X, y, sample_weight : array-like
            As for `fit`.

        Returns
        -------
        self
        """
        return self._partial_fit(X, y, sample_weight, None)

    def predict(self, X: ArrayLike) -> Array:
        """The targets, of shape (n_samples,) or (n_samples, n_outputs)."""
        outputs = self._outputs(X)
        return outputs.ravel() if outputs.shape[1] == 1 else outputs

    def _coding(
        self, data: Dataset, y: Any, fresh: bool, incremental: bool, classes: Any
    ) -> NumberCoding:
        self.n_outputs_ = 1 if y.ndim == 1 else y.shape[1]
        return NumberCoding(self.n_outputs_, self._default_output(1), self.loss)

    def _loss(self) -> Objective:
        # SGD and Adam report the mean over outputs. A line search needs the loss of its gradient.
        summed = self.solver in catalog.QUASI_NEWTON or self.loss == "poisson"
        shape = catalog.LOSSES[self.loss].shape
        return Objective(
            self.loss,
            getattr(self, shape) if shape else 0.0,
            error_factor=1.0 if summed else 1 / vars(self).get("n_outputs_", 1),
        )

    def _suit_start(self, network: Network, data: Dataset) -> None:
        # BFGS's long steps towards targets far from 0 and 1 would saturate the hidden units.
        if self.solver != "bfgs" or network.output_activation != "identity":
            return
        weight, total, squares = data.total(_moments)
        with np.errstate(all="ignore"):
            mean = total / weight
            spread = np.sqrt(squares / weight - mean**2)
        if np.isfinite(mean).all():
            network.weights[-1] *= np.where((spread > 0) & (spread < np.inf), spread, 1)
            network.biases[-1] += mean

    def _default_output(self, outputs: int) -> str:
        return "exp" if self.loss == "poisson" else "identity"


def _moments(y: Any, sample_weight: Array | None) -> Array:
    """For each output, the weighted sums of 1, y and y²."""
    table = as_table(y.toarray() if is_sparse(y) else y, "y", column=True).astype(float)
    weights = np.ones(len(table)) if sample_weight is None else sample_weight
    with np.errstate(all="ignore"):
        return np.array([np.einsum("r,rc->c", weights, table**power) for power in range(3)])
