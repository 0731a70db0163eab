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

from bpfast import catalog, rules
from bpfast.codec import records
from bpfast.codec.records import Field
from bpfast.data.arrays import Array, is_sparse
from bpfast.data.coding import ClassCoding
from bpfast.data.labels import (
    CLASS_WEIGHT,
    as_y,
    balanced_weights,
    decide,
    find_classes,
    named_weights,
)
from bpfast.engine import Objective
from bpfast.estimators import docstrings
from bpfast.estimators.base import fitted, is_stochastic
from bpfast.estimators.datasets import Dataset
from bpfast.estimators.mlp import MLP
from bpfast.network import Network

_CLIPPED, _EXACT = Objective("cross_entropy", clipped=True), Objective("cross_entropy")


@docstrings.fill
class MLPClassifier(ClassifierMixin, MLP, kind="MLPClassifier", public=True):
    """A multilayer perceptron for binary, multiclass and multilabel classification.

    It stands in for scikit-learn's class of the same name, and gives the same model from the same
    `random_state`, up to rounding.

    Parameters
    ----------
    {parameters}
    class_weight : "balanced" or dict, optional
        Multiplies each row's weight by its class's. "balanced" gives every class the same total.
        With several labels a row, it weights each label's own term of the loss instead: a dict
        gives the weight of a label's positives, and "balanced" evens those out with its negatives.
    {additions}
    label_smoothing : float, default=0.0
        The share of each target that is spread evenly over the classes.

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

    _rules: ClassVar[Mapping[str, rules.Rule]] = {
        **MLP._rules,
        "class_weight": CLASS_WEIGHT,
        "label_smoothing": rules.FRACTION,
    }
    _fitted: ClassVar[Mapping[str, Field]] = {
        **MLP._fitted,
        "classes_": fitted(records.LABELS),
        "sparse_labels_": fitted(rules.BOOLEAN),
    }
    _essential = (*MLP._essential, "classes_")
    class_weight: Any
    classes_: Array
    loss = "log_loss"
    _numeric_targets = False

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
        layer_norm: bool = False,
        residual: bool = False,
        weight_decay: float = 0.0,
        warmup: float = 0.0,
        clip_norm: float | None = None,
        average: float | None = None,
        label_smoothing: float = 0.0,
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
        return self._partial_fit(X, y, sample_weight, classes)

    def predict(self, X: ArrayLike) -> Any:
        """The likeliest class of each row, or an indicator matrix of its labels."""
        self = self._pinned()
        outputs = self._outputs(X)
        if not self.is_multilabel():
            return self.classes_.take(decide(outputs, False), mode="clip")
        indicators, sparse = decide(outputs, True), vars(self).get("sparse_labels_")
        return scipy.sparse.csr_matrix(indicators) if sparse else indicators

    def predict_proba(self, X: ArrayLike) -> Array:
        """The probability of each of `classes_`, of shape (n_samples, n_classes)."""
        return self._outputs(X, True)

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """The logarithm of `predict_proba`, finite even where a probability rounds to 0."""
        self = self._pinned()
        return self.fitted_network().steadily(_log_probabilities, self._table(X))

    def is_multilabel(self) -> bool:
        return self.out_activation_ != "softmax" and len(self.intercepts_[-1]) > 1

    def _coding(
        self, data: Dataset, y: Any, fresh: bool, incremental: bool, classes: Any
    ) -> ClassCoding:
        if incremental and self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all of y, which partial_fit never sees. Pass a dict."
            )
        known = vars(self).get("classes_") if incremental or not fresh else None
        if incremental and known is None and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if not incremental:
            self._learn_classes(y, known, data.classes(), False)
        elif known is None or not (classes is None or np.array_equal(classes, known)):
            self._learn_classes(y, known, find_classes(as_y(classes, self, "classes")), True)
        has_learnt = known is not None and "network_" in vars(self)
        coding = ClassCoding(self.classes_, self.is_multilabel() if has_learnt else y.ndim == 2)
        if self.class_weight is None:
            return coding
        if self.class_weight == "balanced":
            return coding._replace(class_weights=balanced_weights(data.total(coding.totals)))
        weights = named_weights(self.class_weight, self.classes_)
        if coding.multilabel:
            weights = np.array([np.ones_like(weights), weights])
        return coding._replace(class_weights=weights)

    def _learn_classes(self, y: Any, known: Array | None, found: Array, incremental: bool) -> None:
        if known is None:
            self.classes_ = np.arange(y.shape[1]) if y.ndim == 2 else found
            self.sparse_labels_ = is_sparse(y)
        elif incremental and y.ndim == 1 and not np.array_equal(found, known):
            raise ValueError(f"`classes={found}` is not the same as on the last call: {known}.")
        elif not incremental and not np.array_equal(found, known):
            raise ValueError(
                f"warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {known}, `y` has {found}"
            )

    def _loss(self) -> Objective:
        # A line search needs the true loss of its gradient.
        return _EXACT if self.solver in catalog.QUASI_NEWTON else _CLIPPED

    def _default_output(self, outputs: int) -> str:
        return "softmax" if outputs > 1 else "logistic"


def _log_probabilities(network: Network, table: Any) -> Array:
    probabilities = network.propagate(table, complement=True)
    if probabilities.all():
        return np.log(probabilities)
    logits = network.propagate(table, raw=True)
    if network.output_activation == "softmax":
        with np.errstate(under="ignore"):
            logs = log_softmax(logits, axis=1)
    else:
        logs = log_expit(np.hstack([-logits, logits]) if logits.shape[1] == 1 else logits)
    return np.log(probabilities, out=logs, where=probabilities > 0)
