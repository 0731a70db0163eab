"""SparseAutoencoder."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from bpfast import records, rules
from bpfast.data.arrays import Array, as_table, finite_source, pieces, training_dtype
from bpfast.estimators.base import Estimator
from bpfast.estimators.stages import Stages, staged
from bpfast.model.initialization import draw_layers, uniform
from bpfast.model.layers import Layers
from bpfast.network import Network
from bpfast.training.loop import Watcher
from bpfast.training.objective import Examples, Objective
from bpfast.training.solver import Solver, solver_for
from bpfast.training.stopping import Patience
from bpfast.training.trainer import Trainer, Trains, evaluate

START = uniform(lambda fan_in, fan_out: math.sqrt(6 / (fan_in + fan_out + 1)), zero_biases=True)
# Epochs without progress that SGD and Adam put up with.
_PATIENCE = 10
# Scaling to [0, 1] can overshoot by a rounding.
_SLACK = 1e-6


class Autoencoding(Estimator):
    """The parameters that the two autoencoder estimators share, and what they mean."""

    _rules: ClassVar[Mapping[str, rules.Rule]] = rules.COMMON | {
        "sparsity_target": rules.OPEN_FRACTION,
        "sparsity_weight": rules.NON_NEGATIVE,
        "weight_decay": rules.NON_NEGATIVE,
        "decoder": rules.one_of("sigmoid", "linear"),
        "solver": rules.one_of("lbfgs", "adam", "sgd"),
        "max_iter": rules.COUNT,
        "tol": rules.NON_NEGATIVE,
        "batch_size": rules.COUNT,
        "learning_rate_init": rules.NONE | rules.POSITIVE,
        "verbose": rules.VERBOSE,
    }
    _fitted: ClassVar[Mapping[str, rules.Rule]] = {
        "network_": records.instance(Network),
        "loss_": records.FLOAT,
    }
    _essential: ClassVar[tuple[str, ...]] = ("network_", "n_features_in_")
    sparsity_target: float
    sparsity_weight: float
    weight_decay: float
    decoder: str
    solver: str
    max_iter: int
    tol: float
    batch_size: int
    learning_rate_init: float | None
    n_threads: int | None
    random_state: Any
    network_: Network

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.positive_only = self.decoder == "sigmoid"
        return tags

    @property
    def loss_curve_(self) -> list[float]:
        return self.network_.loss_curve

    @property
    def n_iter_(self) -> int:
        return len(self.network_.loss_curve)

    def _chunk_examples(
        self, table: Any, y: None, sample_weight: None, dtype: np.dtype
    ) -> Examples:
        return self._checked(table)

    def _checked(self, table: Any) -> Examples:
        """The rows as their own targets, once they are known to suit the decoder."""
        source = finite_source(table, "X", self._dtype(table))
        if self.decoder == "sigmoid":
            ranges = np.array([(piece.min(), piece.max()) for piece in pieces(table)], float)
            low, high = ranges.min(), ranges.max()
            if low < -_SLACK or high > 1 + _SLACK:
                raise ValueError(
                    f"{'Negative values in data. ' * int(low < 0)}X runs from {low:g} to {high:g}, "
                    f"but the sigmoid decoder can only give back values in [0, 1]. Scale X, with "
                    f"MinMaxScaler for one, or pass decoder='linear'."
                )
        return Examples(source, source)

    def _dtype(self, table: Any) -> np.dtype:
        return training_dtype(self.precision, table, self.solver)

    def _network(self, arrays: Any, output: str, loss: str, random: RandomState) -> Network:
        layers = Layers(arrays[0], arrays[1], "sigmoid", output, self.precision, self.n_threads)
        layers.dtype = layers.weights[0].dtype
        return Network.around(layers, loss, random)

    def _new_autoencoder(
        self, table: Any, units: int, decoder: str, random: RandomState
    ) -> Network:
        sizes = (table.shape[1], units, table.shape[1])
        arrays = draw_layers(sizes, START, random, self._dtype(table))
        output = "identity" if decoder == "linear" else "sigmoid"
        return self._network(arrays, output, "squared_error", random)

    def _objective(self) -> Objective:
        return Objective(
            weight_decay=self.weight_decay,
            sparsity_target=self.sparsity_target,
            sparsity_weight=self.sparsity_weight,
        )

    def _solver(self, rows: int) -> Solver:
        if self.solver == "lbfgs":
            return Solver("lbfgs", gradient_tolerance=self.tol)
        # Batches of near-equal size, since a last one of a few rows would give wild means.
        batch_size = math.ceil(rows / math.ceil(rows / self.batch_size))
        momentum = 0.9 if self.solver == "sgd" else 0.0
        return solver_for(self.solver, self.learning_rate_init, batch_size, True, momentum)

    def _trainer(self, network: Network, examples: Examples, objective: Objective) -> Trainer:
        dtype, solver = network.weights[0].dtype, self._solver(examples.row_count)
        return Trainer(network, dtype, examples, objective, solver, network.state, self.max_iter)

    def _train(self, stages: Stages, network: Network, trainer: Trains) -> None:
        """Train one network, unless a callback has called a halt."""
        patience = Patience(
            self.tol, math.inf if self.solver == "lbfgs" else _PATIENCE, -math.inf, 0
        )
        watchers: list[Watcher] = [network.loss_curve.append, lambda x: patience.has_run_out(-x)]
        if not stages.stopped:
            self.loss_ = stages.fit(trainer, self.max_iter, watchers).final_loss
        network.state.forget_solver()

    def _independent(self) -> dict[str, Any]:
        return {"network_": copy.deepcopy(self.network_)}

    def _fitted_network(self) -> Network:
        check_is_fitted(self, "network_")
        self.network_.n_threads = self.n_threads
        return self.network_


class SparseAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Autoencoding):
    """Learns features that reconstruct the input while each is rarely active.

    It minimises (1/m) Σ ½‖h(x) − x‖² + (λ/2) Σ w² + β Σ_j KL(ρ ‖ ρ̂_j), where ρ̂_j is the mean
    output of the sigmoid hidden unit j.

    Parameters
    ----------
    n_components : int, default=25
        The hidden units.
    sparsity_target : float, default=0.01
        ρ.
    sparsity_weight : float, default=3.0
        β.
    weight_decay : float, default=1e-4
        λ. Biases do not decay.
    decoder : {"sigmoid", "linear"}, default="sigmoid"
        "sigmoid" needs X in [0, 1].
    solver : {"lbfgs", "adam", "sgd"}, default="lbfgs"
        L-BFGS takes ρ̂ over the whole set. The others, for large sets, take it over each batch.
    max_iter : int, default=400
        The most iterations or epochs. It is a budget: using it up gives no warning.
    tol : float, default=1e-7
        L-BFGS stops when no element of the gradient is larger. The others stop after more than 10
        epochs in which the loss falls by less.
    batch_size : int, default=256
        The most rows for each update of Adam or SGD.
    learning_rate_init : float, optional
        For Adam (0.001 by default), and for SGD (0.1, with a momentum of 0.9).
    verbose : bool, default=False
        Whether to show a progress bar with the loss.
    precision : {"auto", "float64", "float32", "bfloat16"}, default="auto"
    n_threads : int, optional
    random_state : int or numpy.random.RandomState, optional
        As for `MLPClassifier`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        Each hidden unit's weights.
    network_ : Network
        The encoder and the decoder.
    loss_ : float
    loss_curve_ : list of float
    n_iter_, n_features_in_ : int

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from bpfast import SparseAutoencoder
    >>> X = load_digits().data / 16
    >>> model = SparseAutoencoder(16, sparsity_target=0.1, max_iter=50, random_state=0).fit(X)
    >>> codes = model.transform(X)
    >>> codes.shape, round(float(codes.mean()), 1)
    ((1797, 16), 0.1)
    """

    _rules: ClassVar[Mapping[str, rules.Rule]] = {
        **Autoencoding._rules,
        "n_components": rules.COUNT,
    }
    n_components: int

    def __init__(
        self,
        n_components: int = 25,
        *,
        sparsity_target: float = 0.01,
        sparsity_weight: float = 3.0,
        weight_decay: float = 1e-4,
        decoder: str = "sigmoid",
        solver: str = "lbfgs",
        max_iter: int = 400,
        tol: float = 1e-7,
        batch_size: int = 256,
        learning_rate_init: float | None = None,
        verbose: bool = False,
        precision: str = "auto",
        n_threads: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._keep(locals())

    @property
    def components_(self) -> Array:
        return np.transpose(self.network_.weights[0])

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn the features of X, of shape (n_samples, n_features). y is ignored."""
        self._transact(SparseAutoencoder._fit, X)
        return self

    def _fit(self, X: ArrayLike) -> None:
        self._check_parameters()
        table = self._table(X, reset=True)
        examples = self._checked(table)
        self._learn(table, X, lambda network: self._trainer(network, examples, self._objective()))

    def _learn(self, table: Any, X: Any, trainer_for: Callable[[Network], Trains]) -> None:
        random = check_random_state(self.random_state)
        self.network_ = self._new_autoencoder(table, self.n_components, self.decoder, random)
        with staged(self, self.max_iter, (X, None, None), lambda: self._independent) as stages:
            self._train(stages, self.network_, trainer_for(self.network_))

    def transform(self, X: ArrayLike) -> Array:
        """The hidden units' outputs, of shape (n_samples, n_components)."""
        return self._fitted_network().section(0, 1).propagate(self._table(X))

    def inverse_transform(self, X: ArrayLike) -> Array:
        """The decoder's outputs for a result of `transform`."""
        return self._fitted_network().section(1, 2).propagate(as_table(X, "X"))

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Minus the mean of ½‖h(x) − x‖², so that higher is better. y is ignored."""
        network, table = self._fitted_network(), self._table(X)
        dtype = network.dtype_for(table)
        source = finite_source(table, "X", dtype)
        return -evaluate(network, dtype, Examples(source, source), Objective())
