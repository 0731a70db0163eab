"""StackedAutoencoderClassifier."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state

from bpfast import records, rules
from bpfast.data.arrays import Array, as_source
from bpfast.data.labels import single_labels
from bpfast.engine import source as sources
from bpfast.estimators.autoencoder import START, Autoencoding
from bpfast.estimators.base import check_lengths
from bpfast.estimators.stages import staged
from bpfast.model.initialization import draw_layers
from bpfast.training.objective import Examples, Objective


class StackedAutoencoderClassifier(ClassifierMixin, Autoencoding):
    """A deep classifier whose layers start as sparse autoencoders.

    Each hidden layer learns to encode the outputs of the one before. A softmax layer then learns
    the classes from the last codes, and backpropagation fine-tunes the whole.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(200, 200)
    sparsity_target, sparsity_weight, weight_decay : float, default=0.1, 3.0, 3e-3
        For the autoencoders, as in `SparseAutoencoder`.
    fine_tune : bool, default=True
    max_iter : int, default=400
        The most iterations or epochs of each stage.
    classifier_decay : float, default=1e-4
        The weight decay of the softmax layer's training, and of fine-tuning.
    decoder : {"sigmoid", "linear"}, default="sigmoid"
        The first autoencoder's. "sigmoid" needs X in [0, 1].
    solver, tol, batch_size, learning_rate_init, verbose, precision, n_threads, random_state
        As in `SparseAutoencoder`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    network_ : Network
        The encoders and the softmax layer.
    loss_ : float
    loss_curve_ : list of float
        The cross-entropy: of the softmax layer's training, then of fine-tuning.
    n_iter_, n_features_in_ : int

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from bpfast import StackedAutoencoderClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = StackedAutoencoderClassifier((32, 16), max_iter=100, random_state=0)
    >>> model.fit(X[::2] / 16, y[::2]).score(X[1::2] / 16, y[1::2]) > 0.9
    True
    """

    _rules: ClassVar[Mapping[str, rules.Rule]] = {
        **Autoencoding._rules,
        "hidden_layer_sizes": rules.COUNT | rules.sequence_of(rules.COUNT, least=1),
        "fine_tune": rules.BOOLEAN,
        "classifier_decay": rules.NON_NEGATIVE,
    }
    _fitted: ClassVar[Mapping[str, rules.Rule]] = {
        **Autoencoding._fitted,
        "classes_": records.LABELS,
    }
    _essential = (*Autoencoding._essential, "classes_")
    hidden_layer_sizes: Any
    fine_tune: bool
    classifier_decay: float

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (200, 200),
        *,
        sparsity_target: float = 0.1,
        sparsity_weight: float = 3.0,
        weight_decay: float = 3e-3,
        fine_tune: bool = True,
        max_iter: int = 400,
        classifier_decay: float = 1e-4,
        decoder: str = "sigmoid",
        solver: str = "lbfgs",
        tol: float = 1e-7,
        batch_size: int = 256,
        learning_rate_init: float | None = None,
        verbose: bool = False,
        precision: str = "auto",
        n_threads: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._keep(locals())

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train on X, of shape (n_samples, n_features), and one label for each row."""
        self._transact(StackedAutoencoderClassifier._fit, X, y)
        return self

    def _fit(self, X: ArrayLike, y: ArrayLike) -> None:
        self._check_parameters()
        table = self._table(X, reset=True)
        self.classes_, codes = single_labels(y, self)
        check_lengths(table, codes, "y")
        examples, random = self._checked(table), check_random_state(self.random_state)
        labelled = Examples(examples.inputs, sources.labels(codes, len(self.classes_)))
        hidden = rules.as_sizes(self.hidden_layer_sizes)
        sizes = (table.shape[1], *hidden, len(self.classes_))
        weights, biases = draw_layers(sizes, START, random, self._dtype(table))
        # Each stage trains in place on its own part of this network, which can always predict.
        network = self.network_ = self._network(
            (weights, biases), "softmax", "cross_entropy", random
        )
        iterations = self.max_iter * (len(hidden) + 1 + self.fine_tune)
        with staged(self, iterations, (X, y, None), lambda: self._independent) as stages:
            for number, units in enumerate(hidden):
                coder = self._new_autoencoder(
                    table, units, "sigmoid" if number else self.decoder, random
                )
                weights[number], biases[number] = coder.weights[0], coder.biases[0]
                self._train(stages, coder, self._trainer(coder, examples, self._objective()))
                table = coder.section(0, 1).propagate(table)
                source = as_source(table, "X")
                examples = Examples(source, source)
            objective = Objective("cross_entropy", weight_decay=self.classifier_decay)
            head = self._network((weights[-1:], biases[-1:]), "softmax", "cross_entropy", random)
            head.loss_curve = network.loss_curve
            examples = examples._replace(targets=labelled.targets)
            self._train(stages, head, self._trainer(head, examples, objective))
            if self.fine_tune:
                self._train(stages, network, self._trainer(network, labelled, objective))

    def predict_proba(self, X: ArrayLike) -> Array:
        """The probability of each of `classes_`, of shape (n_samples, n_classes)."""
        return self._fitted_network().propagate(self._table(X))

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """The logarithm of `predict_proba`, finite even where a probability rounds to 0."""
        return log_softmax(self._fitted_network().propagate(self._table(X), raw=True), axis=1)

    def predict(self, X: ArrayLike) -> Array:
        """The likeliest class of each row."""
        likeliest = np.argmax(self.predict_proba(X), axis=1)
        return self.classes_[likeliest]
