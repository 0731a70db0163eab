"""Odd and bad input, through every public call."""

import copy
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same_model, mlp, pl, unaligned, weights_of
from sklearn.base import clone

import bpfast
from bpfast.data import arrays

X = np.random.RandomState(0).randint(2, size=(60, 5)).astype(float)
y = np.arange(60) % 2


def read_only(array):
    return np.broadcast_to(array, array.shape)


HOLDERS = {
    "lists": lambda a: a.tolist(),
    "pandas": lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a, index=-np.arange(len(a))),
    "nullable": lambda a: HOLDERS["pandas"](a).astype("Int16"),
    "arrow": lambda a: HOLDERS["pandas"](a).astype("double[pyarrow]"),
    "polars": lambda a: pl.DataFrame(a) if a.ndim == 2 else pl.Series(a),
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "unaligned": unaligned,
    "read-only": read_only,
    "unmasked": np.ma.array,
    **{
        name: lambda a, name=name: a.astype(name)
        for name in ("?", "u1", ">i4", "u8", "f2", ">f4", "g", "O")
    },
}
SETTINGS = {"precision": "float64", "random_state": 0}
ESTIMATORS = {
    "classifier": lambda: bpfast.MLPClassifier(5, max_iter=3, **SETTINGS),
    "regressor": lambda: bpfast.MLPRegressor(
        hidden_layer_sizes=5, max_iter=3, solver="lbfgs", **SETTINGS
    ),
    "autoencoder": lambda: bpfast.SparseAutoencoder(3, max_iter=3, decoder="linear", **SETTINGS),
    "stack": lambda: bpfast.StackedAutoencoderClassifier(
        3, max_iter=3, decoder="linear", **SETTINGS
    ),
    "table": lambda: bpfast.TabularRegressor(
        n_members=1, hidden_layer_sizes=3, effort=0.01, **SETTINGS
    ),
}
NETWORK_CALLS = {
    "predict": lambda net, X, T: [net.predict(X)],
    "forward": lambda net, X, T: net.forward(X),
    "error_signals": lambda net, X, T: net.error_signals(X, T),
    "loss_and_gradient": lambda net, X, T: net.loss_and_gradient(X, T)[1],
    "input_gradient": lambda net, X, T: [net.input_gradient(X)],
    "check_gradient": lambda net, X, T: [bpfast.check_gradient(net, X, T)],
    "train": lambda net, X, T: net.train(X, T, epochs=2).loss,
}


def network(**settings):
    return bpfast.Network((5, 3, 1), random_state=0, **settings)


def outputs(model, rows):
    return getattr(
        model, next(n for n in ("predict_proba", "transform", "predict") if hasattr(model, n))
    )(rows)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_any_holder_gives_the_clean_arrays_estimator(kind, holder):
    hold = HOLDERS[holder]
    model, expected = ESTIMATORS[kind]().fit(hold(X), hold(y)), ESTIMATORS[kind]().fit(X, y)
    assert_same_model(model, expected)
    np.testing.assert_array_equal(outputs(model, hold(X)), outputs(expected, X))


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("call", NETWORK_CALLS)
def test_any_holder_gives_the_clean_arrays_network_results(call, holder):
    hold, run = HOLDERS[holder], NETWORK_CALLS[call]
    np.testing.assert_equal(run(network(), hold(X), hold(y)), run(network(), X, y))


@pytest.mark.parametrize("holder", HOLDERS)
def test_any_holder_gives_the_same_sample_weights(holder):
    weighted = [
        ESTIMATORS["classifier"]().fit(X, y, w) for w in (HOLDERS[holder](X[:, 0]), X[:, 0])
    ]
    assert_same_model(*weighted)


def untidy(index_type):
    """X with unsorted and repeated indices, and a stored zero."""
    tidy = scipy.sparse.csr_array(X)
    rows = [
        np.r_[tidy.indices[a:b][::-1], tidy.indices[a:b], 0]
        for a, b in zip(tidy.indptr, tidy.indptr[1:], strict=False)
    ]
    data = np.concatenate([np.r_[np.full(len(row) - 1, 0.5), 0] for row in rows])
    matrix = scipy.sparse.csr_array(
        (data, np.concatenate(rows), np.cumsum([0, *map(len, rows)])), X.shape
    )
    matrix.indices, matrix.indptr = (
        matrix.indices.astype(index_type),
        matrix.indptr.astype(index_type),
    )
    return matrix


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("kind", ["classifier", "regressor", "autoencoder", "stack"])
@pytest.mark.parametrize(
    "form", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia", "matrix", "bool", np.int32, np.int64]
)
def test_any_sparse_form_gives_the_dense_result(kind, form):
    others = {
        "matrix": lambda: scipy.sparse.csr_matrix(X),
        "bool": lambda: scipy.sparse.csr_array(X > 0),
    }
    rows = (
        untidy(form)
        if isinstance(form, type)
        else others.get(form, lambda: scipy.sparse.coo_array(X).asformat(form))()
    )
    stored = rows.nnz
    model, expected = ESTIMATORS[kind]().fit(rows, y), ESTIMATORS[kind]().fit(X, y)
    assert_same_model(model, expected, 1e-12)
    np.testing.assert_allclose(outputs(model, rows), outputs(expected, X))
    assert rows.nnz == stored


def peak_memory(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_rows_are_never_made_dense(solver):
    rows = scipy.sparse.random_array((20_000, 20_000), density=1e-4, format="csr", rng=0)
    model = mlp(bpfast, solver=solver, hidden_layer_sizes=2, max_iter=2, early_stopping=True)
    assert peak_memory(lambda: model.fit(rows, np.arange(20_000) % 3).predict(rows)) < 30e6


@pytest.mark.parametrize(
    ("dtype", "order"),
    [("f4", "C"), ("f8", "C"), ("u1", "C"), ("f4", "F"), ("f2", "C"), (">f4", "C")],
)
@pytest.mark.parametrize("settings", [{}, {"early_stopping": True}, {"solver": "lbfgs"}])
def test_a_memory_map_is_never_copied(dtype, order, settings, tmp_path):
    np.memmap(tmp_path / "rows", dtype, "w+", shape=(60_000, 400), order=order)[::7] = 1
    rows, labels = (
        np.memmap(tmp_path / "rows", dtype, "r", shape=(60_000, 400), order=order),
        np.arange(60_000) % 2,
    )
    model = mlp(bpfast, max_iter=1, precision="float32", n_threads=2, **settings)
    # The first fit of its kind imports modules.
    clone(model).fit(rows[:100], labels[:100])
    # scikit-learn's split makes an object for each row, and with no GIL an object is larger.
    larger_objects = len(rows) * (object.__basicsize__ - 16)
    assert peak_memory(lambda: model.fit(rows, labels).predict(rows)) < 6e6 + larger_objects


def test_rows_that_lie_by_columns_are_copied_only_up_to_a_limit(monkeypatch):
    rows = np.ones((40_000, 100), order="F")
    model, labels = mlp(bpfast, max_iter=2).fit(X, y), np.arange(len(rows)) % 2
    assert peak_memory(lambda: model.fit(rows, labels)) > rows.nbytes
    copied = copy.deepcopy(model)
    monkeypatch.setattr(arrays, "_MOST_COPIED", rows.nbytes - 1)
    assert peak_memory(lambda: model.fit(rows, labels)) < rows.nbytes / 5
    assert_same_model(model, copied)


@pytest.mark.parametrize("dtype", [object, "category", "string", "string[pyarrow]"])
def test_labels_as_text_in_any_series_give_the_same_model(dtype):
    names = np.array(["emu", "cat", "Dog"])[np.arange(60) % 3]
    model, expected = (
        ESTIMATORS["classifier"]().fit(X, labels)
        for labels in (pd.Series(names, dtype=dtype), names)
    )
    assert_same_model(model, expected)
    np.testing.assert_array_equal(model.classes_, expected.classes_, strict=True)
    with pytest.raises(ValueError, match="it holds 'dog'"):
        model.partial_fit(X[:2], pd.Series(["cat", "dog"], dtype=dtype))
    with pytest.raises(ValueError, match="missing label"):
        model.partial_fit(X[:2], pd.Series(["cat", None], dtype=dtype))


def frame_of(rows):
    return pd.DataFrame(rows, columns=list("abcde"))


CONTAINERS = {
    "lists": (np.ndarray.tolist, np.ndarray.tolist),
    "pandas": (frame_of, pd.Series),
    "nullable": (
        lambda rows: frame_of(rows).convert_dtypes(),
        lambda v: pd.Series(v).convert_dtypes(),
    ),
    "polars": (
        lambda rows: pl.DataFrame(rows, list("abcde"), orient="row"),
        lambda v: pl.Series(v),
    ),
}


@pytest.mark.parametrize("labels", [y, y > 0, y + 0.0, np.array(["b", "a"])[y]], ids="ibfU")
@pytest.mark.parametrize("form", CONTAINERS)
def test_a_stream_in_any_container_gives_the_same_model(form, labels):
    (as_rows, as_labels), classes = CONTAINERS[form], np.unique(labels)
    model, expected = mlp(bpfast), mlp(bpfast)
    for rows in np.split(np.arange(60), [10, 20, 30, 35, 40, 50]):
        model.partial_fit(as_rows(X[rows]), as_labels(labels[rows]), classes=classes)
        expected.partial_fit(X[rows], labels[rows], classes=classes)
    assert_same_model(model, expected)
    assert (model.t_, model.loss_curve_) == (60, expected.loss_curve_)


@pytest.mark.parametrize("kind", ["classifier", "regressor"])
def test_a_stream_of_frames_is_checked_at_every_call(kind):
    model = ESTIMATORS[kind]().set_params(solver="adam")
    rows, labels = frame_of(X), pd.Series(y + 0.0)
    model.fit(rows, labels).partial_fit(rows, labels).partial_fit(rows, labels)
    before = copy.deepcopy(model)
    for arguments, message in [
        ((rows[list("bacde")], labels), "same order"),
        ((rows.mask(rows.index.to_series() == 3, axis=0), labels), "X contains NaN in row 3"),
        ((rows, labels.mask(labels.index == 3)), "y contains NaN"),
        ((rows, [*labels[1:], np.nan]), "y contains NaN"),
        ((rows, labels[1:]), "inconsistent numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    assert_same_model(model, before)
    # scikit-learn turns a frame of sparse columns into a sparse matrix.
    for each in (model, before):
        each.partial_fit(rows.astype(pd.SparseDtype(float, 0)), labels)
    assert_same_model(model, before)


def test_log_probabilities_do_not_depend_on_numpys_error_state():
    model = ESTIMATORS["classifier"]().fit(X, np.arange(60) % 3)
    with np.errstate(all="raise"):
        assert np.isfinite(model.predict_log_proba(1e5 * X)).all()


def test_a_frames_names_are_checked_as_in_scikit_learn():
    frame = pd.DataFrame(X, columns=list("abcde")).astype({"b": "int8", "c": "float32"})
    named, plain = (ESTIMATORS["classifier"]().fit(rows, y) for rows in (frame, X))
    np.testing.assert_array_equal(named.predict_proba(frame), plain.predict_proba(X))
    for other in (frame[list("bacde")], frame[list("abcd")], frame.rename(columns={"e": "f"})):
        with pytest.raises(ValueError, match="feature names should match"):
            named.predict(other)
    for rows in (X.tolist(), pd.DataFrame(X)):
        with pytest.warns(UserWarning, match="does not have valid feature names"):
            named.predict(rows)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        plain.predict(frame)
    assert not hasattr(named.fit(X.tolist(), y), "feature_names_in_")


def test_a_whole_set_gradient_takes_no_more_memory_for_more_rows():
    net, rows = bpfast.Network((5, 50, 5), n_threads=1), np.ones((500_000, 5))
    few, many = (
        peak_memory(lambda n=n: net.loss_and_gradient(rows[:n], rows[:n]))
        for n in (50_000, 500_000)
    )
    assert many < few + 100_000


def with_value(value):
    rows = X.astype(object if value is None else float)
    rows[41, 3] = value
    return rows


BAD = {
    "NaN": (with_value(np.nan), "NaN in row 41, column 3"),
    "None": (with_value(None), "NaN"),
    "infinity": (with_value(-np.inf), "infinity in row 41, column 3"),
    "overflow": (with_value(1e300), "1e.300, which overflows to infinity in float32"),
    "sparse NaN": (scipy.sparse.csr_array(with_value(np.nan)), "NaN"),
    "missing": (pd.DataFrame(with_value(np.nan)).astype("Float64"), "NaN|missing"),
    "masked": (np.ma.masked_equal(X, 1), "masked"),
    "no rows": (X[:0], "0 sample|empty"),
    "vector": (X[:, 0], "2D|2 dimensions"),
    "cube": (X[:, :, None], "dim"),
    "ragged": ([[1, 2], [3]], "inhomogeneous"),
    "text": (np.full(X.shape, "a"), "string|real numbers"),
    "complex": (X + 1j, "[Cc]omplex"),
}


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("kind", ["classifier", "regressor", "autoencoder", "stack"])
def test_bad_rows_are_named_and_leave_an_estimator_as_it_was(kind, bad):
    (rows, message), model = BAD[bad], ESTIMATORS[kind]().set_params(precision="float32").fit(X, y)
    before, attributes = copy.deepcopy(model), dict(vars(model))
    calls = [lambda: model.fit(rows, y + 5), lambda: outputs(model, rows)]
    for call in calls + [lambda: model.partial_fit(rows, y)] * hasattr(model, "partial_fit"):
        with pytest.raises(ValueError, match=message):
            call()
    assert all(vars(model)[name] is value for name, value in attributes.items())
    assert_same_model(model, before)


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("call", [name for name in NETWORK_CALLS if name != "check_gradient"])
def test_bad_rows_are_named_and_leave_a_network_as_it_was(call, bad):
    (rows, message), net = BAD[bad], network(precision="float32")
    with pytest.raises(ValueError, match=message):
        NETWORK_CALLS[call](net, rows, y)
    fresh = network(precision="float32")
    assert net.train(X, y, epochs=1).loss == fresh.train(X, y, epochs=1).loss


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("classifier", (y[1:],), "y has 59, but there are 60"),
        ("classifier", (y + 0.5,), "Unknown label type: continuous"),
        ("classifier", (["a", np.nan] * 30,), "missing label"),
        ("classifier", (np.where(y, 1, np.nan),), "NaN"),
        ("classifier", (X * 3 + y[:, None],), "only 0 and 1"),
        ("classifier", (None,), "y is None"),
        ("regressor", (np.where(y, 1, np.inf),), "y contains infinity"),
        ("regressor", (["a"] * 60,), "real numbers"),
        ("regressor", (y, np.zeros(60)), "not zero"),
        ("regressor", (y, np.ones(3)), r"sample_weight has shape \(3,\)"),
        ("regressor", (y, np.full(60, np.nan)), "sample_weight contains NaN"),
    ],
)
def test_bad_targets_and_weights_are_named(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        ESTIMATORS[kind]().fit(X, *arguments)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_bad_parameter_is_a_value_error_and_a_type_error(kind):
    for name in ESTIMATORS[kind]().get_params():
        with pytest.raises(ValueError, match=f"The '{name}' parameter of") as caught:
            ESTIMATORS[kind]().set_params(**{name: object()}).fit(X, y)
        assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize("index", [-1, 10**6])
@pytest.mark.parametrize("part", [0, 1])
def test_corrupt_sparse_indices_are_refused(form, index, part):
    rows = scipy.sparse.coo_array(X).asformat(form)
    (rows.coords if form == "coo" else (rows.indices, rows.indptr))[part][1] = index
    for call in (lambda: network().predict(rows), lambda: ESTIMATORS["classifier"]().fit(rows, y)):
        with pytest.raises(ValueError, match=r"ind(ex|ices|ptr)"):
            call()


def test_indices_corrupted_during_a_fit_do_not_crash():
    rows = scipy.sparse.csr_array(X)

    def corrupt(model, *_):
        rows.indices[::2], rows.indptr[1::3] = 2**30, 2**30
        return 0

    assert np.isfinite(
        weights_of(mlp(bpfast, early_stopping=True, scoring=corrupt).fit(rows, y))
    ).all()


@pytest.mark.parametrize(
    "replacement",
    [
        np.ones((5, 4)),
        np.ones((4, 3)),
        np.ones(15),
        np.ones((5, 0)),
        None,
        "text",
        np.ones((5, 3), complex),
        np.full((5, 3), np.nan),
    ],
)
@pytest.mark.parametrize("call", NETWORK_CALLS)
def test_replaced_weights_that_do_not_fit_are_a_clear_error(call, replacement):
    net = network()
    NETWORK_CALLS[call](net, X, y)
    net.weights[0] = replacement
    with pytest.raises(ValueError, match=r"weights|network has 4 inputs"):
        NETWORK_CALLS[call](net, X, y)


def test_an_array_reshaped_in_place_is_noticed():
    net = network()
    net.predict(X)
    net.weights[0].resize((3, 5))
    with pytest.raises(ValueError, match="weights"):
        net.predict(X)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_deleting_any_attribute_raises_or_is_harmless(kind):
    fitted = ESTIMATORS[kind]().fit(X, y)
    for name in vars(copy.deepcopy(fitted)):
        model = copy.deepcopy(fitted)
        delattr(model, name)
        with suppress(AttributeError, ValueError):
            np.testing.assert_array_equal(outputs(model, X), outputs(fitted, X))


@given(
    st.sampled_from(list(ESTIMATORS)),
    st.sampled_from([0, 5e-324, 1e-40, 1e10, 1e30, 1e38, 1e150, 1e308]),
    st.sampled_from([1, 2, 60]),
    st.sampled_from(["float32", "float64"]),
)
def test_extreme_input_gives_finite_results_or_a_clear_error(kind, scale, rows, precision):
    model = ESTIMATORS[kind]().set_params(precision=precision)
    try:
        results = outputs(model.fit(X[:rows] * scale, y[:rows]), X * scale)
    except ValueError as error:
        message = str(error)
    else:
        message = (
            "finite" if np.isfinite(results).all() and np.isfinite(weights_of(model)).all() else ""
        )
    assert any(word in message for word in ("finite", "overflow", "1 class"))


@pytest.mark.parametrize("width", [10**9, 2**32, 2**63, 10**30])
def test_a_network_too_large_for_any_memory_is_refused_with_its_size(width):
    for call in (
        lambda: bpfast.Network((width, width, 1)),
        lambda: mlp(bpfast, hidden_layer_sizes=(width, width)).fit(X, y),
    ):
        with pytest.raises(MemoryError, match=r"weights.*MiB"):
            call()


@pytest.mark.subprocess
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_network_too_large_for_a_memory_cap_is_refused():
    program = (
        "import bpfast, resource; resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32));"
        "bpfast.Network((20_000, 20_000))"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "MemoryError: Layers of (20000, 20000) units have 400,020,000 weights" in printed
