"""To and from scikit-learn's own MLP classes."""

import copy
from typing import Any

import numpy as np
from sklearn import neural_network
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.validation import check_is_fitted

from bpfast import catalog
from bpfast.codec.records import snapshot
from bpfast.data.arrays import FLOAT32
from bpfast.estimators.classifier import MLPClassifier
from bpfast.estimators.mlp import MLP
from bpfast.estimators.regressor import MLPRegressor
from bpfast.formats.pipelines import replacing_models
from bpfast.network import Network

_TWINS = (
    (MLPClassifier, neural_network.MLPClassifier),
    (MLPRegressor, neural_network.MLPRegressor),
)
_THEIR_NAMES: dict[str, list[Any]] = {
    "activation": [row.scikit_learn for row in catalog.ACTIVATIONS.values()],
    "loss": [name for name, row in catalog.LOSSES.items() if row.scikit_learn],
    "learning_rate": ["constant", "invscaling", "adaptive"],
    "solver": [name for name, row in catalog.SOLVERS.items() if row.scikit_learn],
}
# They have no bearing on what a fit means.
_DROPPED = ("precision", "n_threads", "huber_delta", "quantile")
_ARRAYS = ("coefs_", "intercepts_", "out_activation_")
_FITTED = (
    "best_loss_",
    "best_validation_score_",
    "classes_",
    "feature_names_in_",
    "loss_",
    "loss_curve_",
    "n_features_in_",
    "n_iter_",
    "n_layers_",
    "n_outputs_",
    "t_",
    "validation_scores_",
)


def _copy_attributes(names: tuple[str, ...], source: Any, target: Any) -> None:
    for name in names:
        if hasattr(source, name):
            setattr(target, name, copy.deepcopy(getattr(source, name)))


def to_sklearn(model: MLPClassifier | MLPRegressor | Network | Pipeline) -> Any:
    """A copy of a fitted model as scikit-learn's MLP. The solver starts afresh in it.

    A pipeline is copied with each MLP in it replaced. A `Network` becomes a classifier, of the
    classes 0, 1 and so on, if its loss is the cross-entropy or its output a softmax. Any other
    becomes a regressor.

    Raises
    ------
    ValueError
        If a parameter has a value that scikit-learn lacks. Where that only affects training, as
        `dropout` does, reset it with `set_params` first.

    Examples
    --------
    >>> import bpfast
    >>> model = bpfast.MLPClassifier(solver="lbfgs").fit([[0], [1]], ["no", "yes"])
    >>> bpfast.to_sklearn(model).predict([[1]]).tolist()
    ['yes']
    """
    if isinstance(model, Pipeline):
        return replacing_models(model, _part_of_pipeline)
    return _fitted_twin(_estimator_holding(model.still()) if isinstance(model, Network) else model)


def _part_of_pipeline(model: Any) -> Any:
    # A search or an ensemble also holds the unfitted model that it clones.
    is_template = isinstance(model, MLP) and not model.__sklearn_is_fitted__()
    return _unfitted_twin(model, {}) if is_template else _fitted_twin(model)


def _estimator_holding(network: Network) -> MLP:
    """An estimator that predicts as the network does."""
    architecture = network.architecture()
    architecture.refuse_input_parameters("scikit-learn")
    sizes, (*hidden, output) = architecture.layer_sizes, architecture.activations
    if len(set(hidden)) > 1:
        raise ValueError(f"scikit-learn has one activation for all hidden layers, not {hidden}.")
    for name in ("layer_norm", "residual"):
        if getattr(network, name):
            raise ValueError(f"scikit-learn's MLPs cannot represent {name}=True.")
    settings: dict[str, Any] = {
        "hidden_layer_sizes": sizes[1:-1],
        "activation": hidden[0] if hidden else "relu",
    }
    arrays = network.grouped(network.bind(FLOAT32, of_rows=True).arrays)
    weights, biases = arrays["weights"], arrays["biases"]
    model: MLP
    if output != "softmax" and network.loss != "cross_entropy":
        # Its regressor predicts through exp only under the Poisson loss.
        model = MLPRegressor("poisson" if output == "exp" else network.loss, **settings)
    elif output == "softmax" and sizes[-1] == 1:
        raise ValueError("scikit-learn cannot represent a softmax over one output.")
    else:
        model = MLPClassifier(**settings)
        model.classes_ = np.arange(max(2, sizes[-1]))
        if output == "softmax" and sizes[-1] == 2:
            # Its binary classifiers have one logistic output.
            weights[-1], biases[-1], output = np.diff(weights[-1]), np.diff(biases[-1]), "sigmoid"
    model.coefs_, model.intercepts_ = weights, biases
    model.out_activation_ = "logistic" if output == "sigmoid" else output
    return model


def _unfitted_twin(model: MLP, changes: dict[str, Any]) -> Any:
    ours, theirs = next(pair for pair in _TWINS if isinstance(model, pair[0]))
    twin, defaults = theirs(), ours().get_params()
    settings = {name: getattr(model, name) for name in defaults} | changes
    if settings["activation"] == "sigmoid":
        settings["activation"] = "logistic"
    for name, value in settings.items():
        if name in twin.get_params() and (name not in _THEIR_NAMES or value in _THEIR_NAMES[name]):
            setattr(twin, name, copy.deepcopy(value))
        elif name not in _DROPPED and value != defaults[name]:
            raise ValueError(
                f"scikit-learn's {type(twin).__name__} cannot represent {name}={value!r}."
            )
    return twin


def _fitted_twin(model: Any) -> Any:
    if not isinstance(model, MLPClassifier | MLPRegressor):
        raise ValueError(
            f"scikit-learn has no twin for a {type(model).__name__}: only for bpfast's MLPs, a "
            f"Network, or a Pipeline of such."
        )
    model = snapshot(model, ("state",))
    network = model.fitted_network()
    layers = {name: getattr(network, name) for name in ("activation", "layer_norm", "residual")}
    twin = _unfitted_twin(model, layers)
    _copy_attributes(_ARRAYS + _FITTED, model, twin)
    sizes = network.layer_sizes
    twin.n_layers_, twin.n_features_in_, twin.n_outputs_ = len(sizes), sizes[0], sizes[-1]
    # Its classes have no public way to take these, and need them to predict and to train on.
    twin._best_coefs, twin._best_intercepts = copy.deepcopy((twin.coefs_, twin.intercepts_))
    twin._no_improvement_count = 0
    if isinstance(model, MLPClassifier):
        labels = np.eye(2, sizes[-1], dtype=int) if model.is_multilabel() else model.classes_
        twin._label_binarizer = LabelBinarizer().fit(labels)
        twin._label_binarizer.sparse_input_ = getattr(model, "sparse_labels_", False)
    return twin


def from_sklearn(model: Any) -> MLPClassifier | MLPRegressor:
    """A copy of scikit-learn's fitted MLP as bpfast's. The solver starts afresh in it.

    Examples
    --------
    >>> import bpfast
    >>> from sklearn.neural_network import MLPClassifier
    >>> model = MLPClassifier(solver="lbfgs").fit([[0], [1]], ["no", "yes"])
    >>> bpfast.from_sklearn(model).predict([[1]]).tolist()
    ['yes']
    """
    kinds = [pair for pair in _TWINS if isinstance(model, pair[1])]
    if not kinds:
        raise ValueError(
            f"from_sklearn takes scikit-learn's MLPClassifier or MLPRegressor, but model is a "
            f"{type(model).__module__}.{type(model).__name__}."
        )
    check_is_fitted(model, "coefs_")
    ours = kinds[0][0](
        **{name: copy.deepcopy(getattr(model, name)) for name in kinds[0][1]().get_params()}
    )
    _copy_attributes(_ARRAYS, model, ours)
    network = ours.fitted_network()
    network.dtype = network.bind(ours.coefs_[0].dtype, of_rows=True).dtype
    _copy_attributes(_FITTED, model, ours)
    if isinstance(ours, MLPClassifier):
        ours.sparse_labels_ = bool(model._label_binarizer.sparse_input_)
    return ours
