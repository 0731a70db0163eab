"""Models as ONNX graphs."""

from typing import TYPE_CHECKING, Any

import numpy as np

import bpfast
from bpfast.data.arrays import FLOAT32, Array
from bpfast.extras import require
from bpfast.model.layers import Layers
from bpfast.network import Network

if TYPE_CHECKING:
    import onnx

# Old enough for every runtime in use, and new enough for Softmax to mean one axis.
_OPSET, _IR_VERSION = 17, 8
# ONNX's default constants for these operators are the engine's.
_OPERATORS = {
    "identity": "Identity",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "relu": "Relu",
    "leaky_relu": "LeakyRelu",
    "elu": "Elu",
    "selu": "Selu",
    "softplus": "Softplus",
    "exp": "Exp",
    "softmax": "Softmax",
}


class _Graph:
    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.outputs: list[Any] = []

    def constant(self, values: Array) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(values, name))
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def tensor(self, name: str, dtype: np.dtype, *widths: int) -> Any:
        element = self.onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return self.onnx.helper.make_tensor_value_info(name, element, ["rows", *widths])

    def output(self, value: str, name: str, dtype: np.dtype, *widths: int) -> None:
        self.nodes.append(self.onnx.helper.make_node("Identity", [value], [name], name))
        self.outputs.append(self.tensor(name, dtype, *widths))


def to_onnx(model: Any) -> "onnx.ModelProto":
    """A model as an ONNX graph in float32, with one input, `X`, of any number of rows.

    A classifier's outputs are `label` and `probabilities`. Any other model's is `Y`, of shape
    (rows, outputs); for a `SparseAutoencoder`, that is the result of `transform`.

    Parameters
    ----------
    model : Network, or a fitted MLP or autoencoder estimator

    Examples
    --------
    >>> import bpfast
    >>> model = bpfast.MLPClassifier(solver="lbfgs").fit([[0], [1]], ["no", "yes"])
    >>> [output.name for output in bpfast.to_onnx(model).graph.output]
    ['label', 'probabilities']
    """
    layers, graph, value = _layers_of(model), _Graph(), "X"
    layers.refuse_non_finite(FLOAT32)
    for w, b, name in zip(*layers.arrays_as(FLOAT32), layers.activations, strict=True):
        sums = graph.node("Gemm", value, graph.constant(w), graph.constant(b))
        value = graph.node(_OPERATORS[name], sums)
    if hasattr(model, "classes_"):
        _classify(graph, value, layers, model.classes_)
    else:
        graph.output(value, "Y", FLOAT32, layers.layer_sizes[-1])
    helper, inputs = graph.onnx.helper, [graph.tensor("X", FLOAT32, layers.layer_sizes[0])]
    return helper.make_model(
        helper.make_graph(
            graph.nodes, type(model).__name__, inputs, graph.outputs, graph.constants
        ),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="bpfast",
        producer_version=bpfast.__version__,
    )


def _layers_of(model: Any) -> Layers:
    if isinstance(model, Network):
        return model
    if not hasattr(model, "_fitted_network"):
        raise ValueError(
            f"to_onnx takes a Network, an MLP estimator or an autoencoder, but model is a "
            f"{type(model).__module__}.{type(model).__name__}."
        )
    network = model._fitted_network()
    return network.section(0, 1) if hasattr(model, "transform") else network


def _classify(graph: _Graph, outputs: str, layers: Layers, classes: Array) -> None:
    width, int64 = layers.layer_sizes[-1], np.dtype(np.int64)
    if width == 1:
        rest = graph.node("Sub", graph.constant(np.ones((), FLOAT32)), outputs)
        outputs, width = graph.node("Concat", rest, outputs, axis=1), 2
    elif layers.activations[-1] != "softmax":
        present = graph.node("Greater", outputs, graph.constant(np.full((), 0.5, FLOAT32)))
        indicators = graph.node("Cast", present, to=graph.onnx.TensorProto.INT64)
        graph.output(indicators, "label", int64, width)
    if not graph.outputs:
        labels = np.resize(_as_tensor(classes), width)
        likeliest = graph.node("ArgMax", outputs, axis=1, keepdims=0)
        graph.output(graph.node("Gather", graph.constant(labels), likeliest), "label", labels.dtype)
    graph.output(outputs, "probabilities", FLOAT32, width)


def _as_tensor(classes: Array) -> Array:
    labels = classes.tolist()
    if all(isinstance(label, str) for label in labels):
        return np.array(labels, object)
    numbers = np.array(labels)
    if classes.dtype.kind in "Mm" or numbers.dtype.kind not in "biuf":
        raise ValueError(f"ONNX has no type for the labels {classes}. Train on text or numbers.")
    return numbers
