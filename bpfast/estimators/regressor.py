"""MLPRegressor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from bpfast import rules
from bpfast.data.arrays import Array, as_table, finite_source, is_sparse
from bpfast.data.labels import as_y
from bpfast.data.targets import check_targets
from bpfast.estimators import docstrings
from bpfast.estimators.mlp import MLP, Targets, is_stochastic
from bpfast.estimators.scoring import RSquared
from bpfast.training.objective import Objective


@docstrings.fill
class MLPRegressor(RegressorMixin, MLP):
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
        "loss": rules.one_of(*(name for name in rules.LOSSES if name != "cross_entropy")),
        "huber_delta": rules.POSITIVE,
        "quantile": rules.OPEN_FRACTION,
    }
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
        self._transact(MLP._train, X, y, sample_weight, True, None)
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The targets, of shape (n_samples,) or (n_samples, n_outputs)."""
        outputs = self._fitted_network().propagate(self._table(X))
        return outputs.ravel() if outputs.shape[1] == 1 else outputs

    def _as_y(self, y: Any, name: str) -> Any:
        return as_y(y, self, name, numeric=True)

    def _learn_targets(self, y: Any, fresh: bool, incremental: bool, classes: Any) -> Any:
        y = self._as_y(y, "y")
        self.n_outputs_ = 1 if y.ndim == 1 else y.shape[1]
        return y

    def _encode(
        self, y: Any, weights: Array | None, dtype: np.dtype, like: Targets | None
    ) -> Targets:
        name, output = "y" if like is None else "y_val", self._default_output(1)
        table = as_table(y, name, column=True)
        source = finite_source(table, name, dtype)
        check_targets(table, name, self.loss, output)
        return Targets(y, table, source, output, weights)

    def _loss(self) -> Objective:
        # SGD and Adam report the mean over outputs. L-BFGS needs the true loss of its gradient.
        summed = self.solver == "lbfgs" or self.loss == "poisson"
        return Objective(
            self.loss,
            self.quantile if self.loss == "quantile" else self.huber_delta,
            error_factor=1.0 if summed else 1 / vars(self).get("n_outputs_", 1),
        )

    def _default_score(self, encoded: Any, weights: Array | None) -> Callable[[Array], float]:
        return RSquared(encoded.toarray() if is_sparse(encoded) else encoded, weights)

    def _default_output(self, outputs: int) -> str:
        return "exp" if self.loss == "poisson" else "identity"
