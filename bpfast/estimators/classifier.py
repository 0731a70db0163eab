"""MLPClassifier."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.random import RandomState
from numpy.typing import ArrayLike
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from bpfast import records, rules
from bpfast.data.arrays import Array, is_sparse
from bpfast.data.labels import CLASS_WEIGHT, Labels, as_y, decide, find_classes
from bpfast.estimators import docstrings
from bpfast.estimators.mlp import MLP, Targets, is_stochastic
from bpfast.estimators.scoring import accuracy
from bpfast.training.objective import Objective

_CLIPPED, _EXACT = Objective("cross_entropy", clipped=True), Objective("cross_entropy")


@docstrings.fill
class MLPClassifier(ClassifierMixin, MLP):
    """A multilayer perceptron for binary, multiclass and multilabel classification.

    It stands in for scikit-learn's class of the same name, and gives the same model from the same
    `random_state`, up to rounding.

    Parameters
    ----------
    {parameters}
    class_weight : "balanced" or dict, optional
        Multiplies each row's weight by its class's. "balanced" gives every class the same total.
        With several labels a row, the weights of a row's labels multiply.
    {additions}

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    {attributes}

    Examples
    --------
    >>> from bpfast import MLPClassifier
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
    >>> MLPClassifier(max_iter=1000, random_state=0).fit(X, y).predict([[1, 0]]).tolist()
    ['differ']
    """

    _rules: ClassVar[Mapping[str, rules.Rule]] = {**MLP._rules, "class_weight": CLASS_WEIGHT}
    _fitted: ClassVar[Mapping[str, rules.Rule]] = {
        **MLP._fitted,
        "classes_": records.LABELS,
        "_class_weights": records.array("f", (1, 2)),
        **dict.fromkeys(("_multilabel", "_sparse_labels"), rules.BOOLEAN),
    }
    _essential = (*MLP._essential, "classes_")
    class_weight: Any
    classes_: Array
    loss = "log_loss"
    _sparse_labels = False

    def __init__(
        self,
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
        class_weight: str | Mapping[Any, float] | None = None,
        scoring: str | Callable[..., float] | None = None,
        dropout: float = 0.0,
        max_time: float | None = None,
        precision: str = "auto",
        n_threads: int | None = None,
    ) -> None:
        self._keep(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @available_if(is_stochastic)
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Train for one epoch on these rows, going on from the last call.

        Parameters
        ----------
        X, y, sample_weight : array-like
            As for `fit`.
        classes : array-like of shape (n_classes,), optional
            Every label that will ever appear. The first call needs it.

        Returns
        -------
        self
        """
        self._transact(MLP._train, X, y, sample_weight, True, classes)
        return self

    def predict(self, X: ArrayLike) -> Any:
        """The likeliest class of each row, or an indicator matrix of its labels."""
        outputs = self._fitted_network().propagate(self._table(X))
        if not self._is_multilabel():
            return self.classes_.take(decide(outputs, False), mode="clip")
        indicators = decide(outputs, True)
        return scipy.sparse.csr_matrix(indicators) if self._sparse_labels else indicators

    def predict_proba(self, X: ArrayLike) -> Array:
        """The probability of each of `classes_`, of shape (n_samples, n_classes)."""
        return self._fitted_network().propagate(self._table(X), complement=True)

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """The logarithm of `predict_proba`, finite even where a probability rounds to 0."""
        probabilities = self.predict_proba(X)
        if probabilities.all():
            return np.log(probabilities)
        logits = self._fitted_network().propagate(self._table(X), raw=True)
        if self.out_activation_ == "softmax":
            logs = log_softmax(logits, axis=1)
        else:
            logs = log_expit(np.hstack([-logits, logits]) if logits.shape[1] == 1 else logits)
        return np.log(probabilities, out=logs, where=probabilities > 0)

    def _is_multilabel(self) -> bool:
        return self.out_activation_ != "softmax" and len(self.intercepts_[-1]) > 1

    def _as_y(self, y: Any, name: str) -> Any:
        return as_y(y, self, name)

    def _learn_targets(self, y: Any, fresh: bool, incremental: bool, classes: Any) -> Any:
        y = as_y(y, self)
        known = vars(self).get("classes_") if incremental or not fresh else None
        if incremental and self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all of y, which partial_fit never sees. Pass a dict."
            )
        if incremental and known is None and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if (
            incremental
            and known is not None
            and (classes is None or np.array_equal(classes, known))
        ):
            return y
        found = find_classes(as_y(classes, self, "classes") if incremental else y)
        if known is None:
            self.classes_ = np.arange(y.shape[1]) if y.ndim == 2 else found
            self._multilabel, self._sparse_labels = y.ndim == 2, is_sparse(y)
        elif incremental and y.ndim == 1 and not np.array_equal(found, known):
            raise ValueError(f"`classes={classes}` is not the same as on the last call: {known}.")
        elif not incremental and not np.array_equal(found, known):
            raise ValueError(
                f"warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {known}, `y` has {found}"
            )
        return y

    def _encode(
        self, y: Any, weights: Array | None, dtype: np.dtype, like: Targets | None
    ) -> Targets:
        multilabel = vars(self).get("_multilabel", y.ndim == 2)
        labels = Labels.encode(y, self.classes_, multilabel, "y" if like is None else "y_val")
        if self.class_weight is not None:
            if like is None:
                self._class_weights = labels.class_weights(
                    self.class_weight, self.classes_, weights
                )
            weights = labels.row_weights(self._class_weights) * (1 if weights is None else weights)
        return Targets(y, labels.values, labels.source(), labels.output_activation, weights)

    def _loss(self) -> Objective:
        # L-BFGS needs the true loss of its gradient.
        return _EXACT if self.solver == "lbfgs" else _CLIPPED

    def _default_score(self, encoded: Any, weights: Array | None) -> Callable[[Array], float]:
        truth = encoded.toarray() if is_sparse(encoded) else encoded
        return lambda outputs: accuracy(truth, decide(outputs, truth.ndim == 2), weights)

    def _default_output(self, outputs: int) -> str:
        return "softmax" if outputs > 1 else "logistic"

    def _strata(self, targets: Targets) -> Array | None:
        if targets.source.shape[1] > 1:
            return None
        # A class too rare to split is named in the error as scikit-learn names it.
        rare = np.bincount(targets.encoded).min() < 2
        return targets.encoded.astype(bool).astype(str) if rare else targets.encoded
