"""One row for each activation, loss and solver: its name, its rules, its kernel and its forms."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Activation(NamedTuple):
    kernel: str
    onnx: Callable[[Any, str], str]  # adds f(s) to a graph of `formats.onnx_graph`
    torch: str  # its module in `torch.nn`, or in `formats.torch_modules`
    hidden: bool = True
    output: bool = False
    scikit_learn: str | None = None  # its name there, as a hidden layer's


def _operator(name: str) -> Callable[[Any, str], str]:
    # ONNX's default constants for its operators are the engine's.
    return lambda graph, s: graph.node(name, s)


def _sigmoid(graph: Any, s: str) -> str:
    # ONNX Runtime's Sigmoid has an absolute error, which takes small results to 0 and below.
    e = graph.node("Exp", graph.node("Neg", s))
    return graph.node("Reciprocal", graph.node("Add", graph.number(1), e))


def _gelu(graph: Any, s: str) -> str:
    erf = graph.node("Erf", graph.node("Mul", s, graph.number(0.5**0.5)))
    half = graph.node("Mul", s, graph.number(0.5))
    return graph.node("Mul", half, graph.node("Add", graph.number(1), erf))


def _silu(graph: Any, s: str) -> str:
    return graph.node("Mul", s, _sigmoid(graph, s))


_SIGMOID = Activation("sigmoid", _sigmoid, "Sigmoid", output=True, scikit_learn="logistic")
ACTIVATIONS = {
    "identity": Activation("identity", _operator("Identity"), "Identity", True, True, "identity"),
    "sigmoid": _SIGMOID,
    "logistic": _SIGMOID,
    "tanh": Activation("tanh", _operator("Tanh"), "Tanh", output=True, scikit_learn="tanh"),
    "relu": Activation("relu", _operator("Relu"), "ReLU", scikit_learn="relu"),
    "leaky_relu": Activation("leaky_relu", _operator("LeakyRelu"), "LeakyReLU"),
    "elu": Activation("elu", _operator("Elu"), "ELU"),
    "selu": Activation("selu", _operator("Selu"), "SELU"),
    "softplus": Activation("softplus", _operator("Softplus"), "Softplus"),
    "gelu": Activation("gelu", _gelu, "GELU"),
    "silu": Activation("silu", _silu, "SiLU"),
    "softmax": Activation("softmax", _operator("Softmax"), "Softmax", hidden=False, output=True),
    "exp": Activation("exp", _operator("Exp"), "Exp", hidden=False, output=True),
}
HIDDEN_ACTIVATIONS = tuple(name for name, row in ACTIVATIONS.items() if row.hidden)
OUTPUT_ACTIVATIONS = tuple(name for name, row in ACTIVATIONS.items() if row.output)


class Loss(NamedTuple):
    """Its name is its kernel's too."""

    outputs: tuple[str, ...] = OUTPUT_ACTIVATIONS  # the activations that it makes sense with
    targets: str = "any"  # or "counts", which are not negative, or "probabilities"
    shape: str | None = None  # the model's attribute that holds its constant
    scikit_learn: bool = False  # whether its MLPRegressor has it


LOSSES = {
    "squared_error": Loss(scikit_learn=True),
    "absolute_error": Loss(),
    "huber": Loss(shape="huber_delta"),
    "quantile": Loss(shape="quantile"),
    "cross_entropy": Loss(("sigmoid", "logistic", "softmax"), "probabilities"),
    "poisson": Loss(("exp",), "counts", scikit_learn=True),
}


class Method(NamedTuple):
    """A solver."""

    rule: str | None  # its kernel. A quasi-Newton solver has none, and only asks for gradients
    rate: float = 1.0  # where none is given
    whole_set: bool = False  # whether every step takes all rows
    betas: bool = False  # whether it keeps running means as Adam does
    decoupled: bool = False  # whether `weight_decay` shrinks the weights apart from the gradient
    scikit_learn: bool = False


SOLVERS = {
    "sgd": Method("sgd", 0.1, scikit_learn=True),
    "adam": Method("adam", 0.001, betas=True, scikit_learn=True),
    "adamw": Method("adamw", 0.001, betas=True, decoupled=True),
    "muon": Method("muon", 0.001, betas=True, decoupled=True),
    "rprop": Method("rprop", 0.01, whole_set=True),
    "lbfgs": Method(None, whole_set=True, scikit_learn=True),
    "bfgs": Method(None, whole_set=True),
}
QUASI_NEWTON = tuple(name for name, row in SOLVERS.items() if row.rule is None)
