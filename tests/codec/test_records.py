"""What a class stores, and models from older formats."""

import copy
import inspect
import io
import pickle
import pickletools
from fractions import Fraction
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
import zoo
from samples import assert_same_model, make, mlp

import bpfast

FORMAT_1 = Path(__file__).parents[1] / "formats" / "fixtures" / "1"
EXPECTED = dict(np.load(FORMAT_1 / "outputs.npz"))
OPENERS = {
    "file": lambda name: bpfast.load(FORMAT_1 / f"{name}.bpfast"),
    "pickle": lambda name: pickle.loads((FORMAT_1 / f"{name}.pickle").read_bytes()),
}


@pytest.fixture(params=["file", "pickle"])
def stored(request, tmp_path):
    """Takes a model through a file or a pickle."""

    def through_file(model):
        bpfast.save(model, tmp_path / "model")
        return bpfast.load(tmp_path / "model")

    return through_file if request.param == "file" else lambda m: pickle.loads(pickle.dumps(m))


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("kind", zoo.MODELS)
def test_a_model_of_format_1_predicts_resumes_and_is_stored_again(kind, opener, stored):
    model = stored(OPENERS[opener](kind))
    np.testing.assert_allclose(zoo.outputs(model), EXPECTED[kind], atol=1e-5)
    resumed = zoo.outputs(zoo.train_on(model))
    np.testing.assert_allclose(resumed, EXPECTED[f"{kind} resumed"], atol=1e-5)


@pytest.mark.parametrize("opener", OPENERS)
def test_other_states_of_format_1_open_whole(opener):
    models = {
        name: OPENERS[opener](name) for name in ("unfitted", "assigned", "multilabel", "rprop")
    }
    assert models["unfitted"].get_params()["layer_norm"] is False
    models["unfitted"].fit(zoo.X, zoo.TEXT)
    for name, model in models.items():
        np.testing.assert_allclose(zoo.outputs(model), EXPECTED[name], atol=1e-5)
    assert models["multilabel"].predict(zoo.X).shape == (60, 3)
    models["rprop"].train(zoo.X, zoo.NUMBERS, epochs=3, solver="rprop")
    np.testing.assert_allclose(zoo.outputs(models["rprop"]), EXPECTED["rprop resumed"], atol=1e-5)


@pytest.mark.parametrize("kind", zoo.MODELS)
def test_a_pickle_names_only_public_classes_and_no_private_field(kind):
    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    data, named = pickle.dumps(zoo.MODELS[kind]()), set()
    Watching(io.BytesIO(data)).load()
    assert {each for each in named if each[0].startswith("bpfast")} == {
        ("bpfast", kind),
        ("bpfast", "Network"),
    }
    words = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert {word for word in words if word.startswith("_")} <= {name for _, name in named}


@pytest.mark.parametrize("kind", [name for name in zoo.MODELS if name != "Network"])
def test_every_parameter_is_stored(kind):
    model = getattr(bpfast, kind)
    assert set(inspect.signature(model).parameters) <= set(model._stored)


def test_a_parameter_that_a_stored_model_lacks_takes_its_default():
    state = mlp(bpfast, dropout=0.5).__getstate__()
    del state["fields"]["dropout"]
    model = bpfast.MLPClassifier.__new__(bpfast.MLPClassifier)
    model.__setstate__(state)
    assert model.get_params() == mlp(bpfast).get_params()


class Mine(bpfast.MLPClassifier):
    pass


def test_a_subclass_and_attributes_of_ones_own_are_copied_too():
    model = Mine(max_iter=2).fit(*make())
    model.note = ["mine"]
    other = copy.deepcopy(model)
    assert (type(other), other.note) == (Mine, ["mine"])
    assert_same_model(other, model)


@pytest.mark.parametrize(
    "parameters",
    [
        {"hidden_layer_sizes": pd.Index([3, 2])},
        {"hidden_layer_sizes": pd.Series([3, 2])},
        {"hidden_layer_sizes": {3}},
        {"hidden_layer_sizes": range(2, 4)},
        {"alpha": Fraction(1, 4), "tol": np.longdouble(0.5), "shuffle": np.True_},
        {"class_weight": MappingProxyType({np.int64(5): np.float32(2)})},
    ],
    ids=str,
)
def test_whatever_fit_accepts_as_a_parameter_is_saved(parameters, tmp_path):
    model = mlp(bpfast, **parameters).fit(*make())
    bpfast.save(model, tmp_path / "model")
    assert_same_model(bpfast.load(tmp_path / "model").fit(*make()), model)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["2024-01-01", "2025-01-01"], "M8[D]"),
        np.array([3, 5], "m8[s]"),
        pd.Series(["a", "b"], dtype="category"),
    ],
    ids=str,
)
def test_labels_that_fit_accepts_are_stored_with_their_weights(labels, stored):
    X, y = make()[0], np.resize(labels, 200)
    model = mlp(bpfast, class_weight={y[0]: 3}).fit(X, y)
    other = stored(model)
    assert other.predict(X).tolist() == model.predict(X).tolist()
    assert_same_model(other.fit(X, y), model)


def test_weights_assigned_in_any_form_are_stored(stored):
    net = bpfast.Network((2, 1))
    net.weights, net.biases = ([[1], [2]],), [np.arange(1)]
    model = bpfast.MLPRegressor()
    model.coefs_, model.intercepts_ = net.weights, net.biases
    for each in (net, model):
        np.testing.assert_array_equal(stored(each).predict([[1, 1]]), each.predict([[1, 1]]))


@pytest.mark.parametrize("memory", [bytes, bytearray])
@pytest.mark.parametrize("kind", zoo.MODELS)
def test_a_model_whose_arrays_arrive_unaligned_predicts_and_resumes(kind, memory):
    model, buffers = zoo.MODELS[kind](), []
    # So Dask sends arrays: they are then views into one message, at any offset.
    data = pickle.dumps(model, 5, buffer_callback=buffers.append)
    views = [memoryview(memory(b"." + buffer.raw()))[1:] for buffer in buffers]
    arrived = pickle.loads(data, buffers=views)
    np.testing.assert_array_equal(zoo.outputs(arrived), zoo.outputs(model))
    assert_same_model(zoo.train_on(arrived), zoo.train_on(model))
