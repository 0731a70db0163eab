import numpy as np
import onnx
import onnxruntime
import pytest
import twin
import zoo
from samples import KINDS, assert_same_model, classes_for, make, mlp
from scipy.special import expit
from sklearn import neural_network

import bpfast


def run_onnx(model, X):
    graph = bpfast.to_onnx(model)
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"X": X.astype(np.float32)}), strict=True))


@pytest.mark.parametrize("hidden", twin.HIDDEN)
@pytest.mark.parametrize("output", twin.OUTPUTS)
def test_onnx_runs_every_activation(hidden, output):
    X, net = (
        make()[0],
        bpfast.Network(
            (4, 7, 5, 3),
            activation=hidden,
            output_activation=output,
            init="uniform",
            init_scale=0.7,
            random_state=0,
        ),
    )
    np.testing.assert_allclose(run_onnx(net, X)["Y"], net.predict(X), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("kind", KINDS)
def test_onnx_runs_every_kind_of_mlp(kind, rows):
    X, y = make(kind)
    model = mlp(bpfast, kind, solver="lbfgs").fit(X, y)
    outputs, X = run_onnx(model, X[:rows]), X[:rows]
    if hasattr(model, "classes_"):
        assert outputs["label"].tolist() == model.predict(X).tolist()
        np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(X), atol=1e-5)
    else:
        np.testing.assert_allclose(outputs["Y"], model.predict(X).reshape(rows, -1), atol=1e-5)


@pytest.mark.parametrize("outputs", [1, 3])
def test_onnx_gives_small_probabilities_to_their_relative_precision(outputs):
    X = np.linspace(-60, 60, 241, dtype=np.float32)[:, None]
    model = mlp(bpfast, hidden_layer_sizes=()).fit(X, np.tile(X > 0, outputs).squeeze())
    model.coefs_[0][:], model.intercepts_[0][:] = 1, 0
    exact = expit(np.hstack([-X, X] if outputs == 1 else [X] * 3).astype(float))
    for probabilities in (run_onnx(model, X)["probabilities"], model.predict_proba(X)):
        np.testing.assert_allclose(probabilities, exact, rtol=1e-5)


def test_onnx_runs_layer_norm_and_residuals(random):
    X, y = make()
    model = mlp(bpfast, hidden_layer_sizes=(8, 8, 5, 5), layer_norm=True, residual=True).fit(X, y)
    np.testing.assert_allclose(
        run_onnx(model, X)["probabilities"], model.predict_proba(X), atol=1e-5
    )


@pytest.mark.parametrize("hidden", [(), (7, 5)])
def test_onnx_gives_an_autoencoders_codes_and_reconstruction(hidden):
    model = bpfast.SparseAutoencoder(3, hidden_layer_sizes=hidden, max_iter=5).fit(zoo.X)
    outputs, codes = run_onnx(model, zoo.X), model.transform(zoo.X)
    np.testing.assert_allclose(outputs["Y"], codes, atol=1e-5)
    np.testing.assert_allclose(outputs["reconstruction"], model.inverse_transform(codes), atol=1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        ["é", "b", "c"],
        [True, False],
        [1.0, 4.0],
        np.uint8([1, 200]),
        np.array([5, 6], object),
        ["only"],
    ],
)
def test_onnx_returns_the_labels(labels):
    X, y = make()[0], np.resize(labels, 200)
    model = mlp(bpfast).fit(X, y)
    assert run_onnx(model, X)["label"].tolist() == model.predict(X).tolist()


@pytest.mark.parametrize(
    ("kind", "name"),
    [("SparseAutoencoder", "Y"), ("StackedAutoencoderClassifier", "probabilities")],
)
def test_onnx_runs_the_autoencoders(kind, name):
    model = zoo.MODELS[kind]()
    np.testing.assert_allclose(run_onnx(model, zoo.X)[name], zoo.outputs(model), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("start", "convert"), [(bpfast, bpfast.to_sklearn), (neural_network, bpfast.from_sklearn)]
)
def test_a_converted_model_predicts_alike_and_trains_apart(kind, start, convert):
    X, y = make(kind)
    model = mlp(start, kind, activation="tanh", alpha=0.5).fit(X, y)
    other = convert(model)
    assert type(other) is type(mlp(neural_network if start is bpfast else bpfast, kind))
    assert (other.alpha, other.loss_curve_, other.t_) == (0.5, model.loss_curve_, model.t_)
    assert other.score(X, model.predict(X)) == pytest.approx(1, abs=1e-12)
    other.partial_fit(X, y, **classes_for(kind, y))
    assert other.loss_ < model.loss_
    assert_same_model(model, mlp(start, kind, activation="tanh", alpha=0.5).fit(X, y))


def test_a_model_from_scikit_learn_can_be_saved(tmp_path):
    model = mlp(neural_network, early_stopping=True).fit(make()[0].astype("f4"), make()[1])
    bpfast.save(bpfast.from_sklearn(model), tmp_path / "model")
    assert_same_model(bpfast.load(tmp_path / "model"), model)


@pytest.mark.parametrize(
    "setting",
    [
        {"activation": "elu"},
        {"loss": "huber"},
        {"dropout": 0.1},
        {"layer_norm": True},
        {"residual": True},
        {"solver": "adamw"},
        {"learning_rate": "cosine"},
        {"weight_decay": 0.1},
    ],
)
def test_what_scikit_learn_lacks_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"cannot represent {next(iter(setting))}="):
        bpfast.to_sklearn(mlp(bpfast, "regression", **setting).fit(*make("regression")))


@pytest.mark.parametrize("convert", [bpfast.to_onnx, bpfast.to_sklearn, bpfast.from_sklearn])
def test_other_models_are_refused_by_name(convert):
    with pytest.raises(ValueError, match="TabularRegressor"):
        convert(bpfast.TabularRegressor())


@pytest.mark.parametrize("export", ["to_sklearn", "to_torch"])
def test_a_tabular_member_is_refused_by_libraries_without_its_first_layer(export):
    if export == "to_torch":
        pytest.importorskip("torch")
    member = zoo.MODELS["TabularRegressor"]().networks_[0]
    with pytest.raises(ValueError, match="embedding and the input scales"):
        getattr(bpfast, export)(member)
