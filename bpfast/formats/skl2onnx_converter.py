"""Teaches skl2onnx the estimators that hold one network.

`register` runs while skl2onnx, or an estimator's module, is being imported. So neither is imported
at the top.
"""

from typing import Any

from sklearn.base import ClassifierMixin

from bpfast.data.arrays import FLOAT32, FLOAT64

# Those of its converter for scikit-learn's MLPClassifier.
_CLASSIFIER_OPTIONS = {
    "zipmap": [True, False, "columns"],
    "output_class_labels": [False, True],
    "nocl": [True, False],
}


def register(kind: type, skl2onnx: Any) -> None:
    classifies = issubclass(kind, ClassifierMixin)
    alias, options = ("Classifier", _CLASSIFIER_OPTIONS) if classifies else ("Network", None)
    skl2onnx.update_registered_converter(
        kind, f"Bpfast{alias}", _set_types, _convert, options=options
    )


def _set_types(operator: Any) -> None:
    from skl2onnx.common import data_types

    model, rows = operator.raw_operator, operator.inputs[0].get_first_dimension()
    if len(operator.inputs) != 1:
        raise ValueError(
            f"{type(model).__name__} takes one input, but gets {len(operator.inputs)}. Pass X as "
            f"an array, or begin the pipeline with a ColumnTransformer."
        )
    is_double = isinstance(operator.inputs[0].type, data_types.DoubleTensorType)
    real = data_types.DoubleTensorType if is_double else data_types.FloatTensorType
    network = model.fitted_network()
    width = network.layer_sizes[-1]
    if not hasattr(model, "classes_"):
        if hasattr(model, "transform"):
            width = network.layer_sizes[model.encoder_layers().stop]
        operator.outputs[0].type = real([rows, width])
        return
    is_text = isinstance(model.classes_[0], str)
    label = data_types.StringTensorType if is_text else data_types.Int64TensorType
    multilabel = width > 1 and network.output_activation != "softmax"
    operator.outputs[0].type = label([rows, width] if multilabel else [rows])
    operator.outputs[1].type = real([rows, max(width, 2)])


def _convert(scope: Any, operator: Any, container: Any) -> None:
    """Copy the model's own graph into the container, under names that are new there."""
    import onnx
    from skl2onnx.common import data_types

    from bpfast.formats.onnx_graph import network_to_onnx

    is_double = isinstance(operator.inputs[0].type, data_types.DoubleTensorType)
    dtype = FLOAT64 if is_double else FLOAT32
    whole = network_to_onnx(operator.raw_operator, dtype)
    wanted = [output.name for output in whole.graph.output][: len(operator.outputs)]
    graph = onnx.utils.Extractor(whole).extract_model(["X"], wanted).graph
    names = {"X": scope.get_unique_variable_name("X")}

    def add(kind: str, inputs: list[str], output: str, **attributes: Any) -> None:
        name = scope.get_unique_operator_name(kind)
        container.add_node(kind, inputs, [output], name=name, **attributes)

    element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    add("Cast", [operator.inputs[0].full_name], names["X"], to=element)
    for tensor in graph.initializer:
        name = names[tensor.name] = scope.get_unique_variable_name(tensor.name)
        # The container copies only a tensor's raw bytes, and text has none.
        values = list(tensor.string_data) or tensor
        container.add_initializer(name, tensor.data_type, list(tensor.dims), values)
    for node in graph.node:
        name = names[node.output[0]] = scope.get_unique_variable_name(node.output[0])
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        add(node.op_type, [names[each] for each in node.input], name, **attributes)
    for name, output in zip(wanted, operator.outputs, strict=True):
        if isinstance(output.type, data_types.Int64TensorType):
            add("Cast", [names[name]], output.full_name, to=onnx.TensorProto.INT64)
        else:
            add("Identity", [names[name]], output.full_name)
