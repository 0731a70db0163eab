import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from samples import make, mlp

import bpfast


def test_loss_curve_plots_every_epoch():
    net, model = bpfast.Network((1, 1)), mlp(bpfast).fit(*make())
    history = net.train([[1]], [1], epochs=4)
    for subject, losses in (
        (net, history.loss),
        (history, history.loss),
        (model, model.loss_curve_),
    ):
        ax = Figure().subplots()
        assert bpfast.plot.loss_curve(subject, ax=ax) is ax
        assert list(ax.lines[0].get_ydata()) == losses


def test_features_shows_each_units_weights_as_a_tile():
    net = bpfast.Network((6, 2, 1))
    net.weights[0][:, 1] = -4, 0, 4, 2, -2, 0
    picture = bpfast.plot.features(net, (2, 3), ax=Figure().subplots()).images[0].get_array()
    np.testing.assert_array_equal(picture[1:3, 5:8], [[0, 0.5, 1], [0.75, 0.25, 0.5]])
    assert (
        bpfast.plot.features(net, (2, 1, 3), ax=Figure().subplots()).images[0].get_array().ndim == 3
    )


def test_what_cannot_be_plotted_is_named(monkeypatch):
    with pytest.raises(ValueError, match="6 values in all"):
        bpfast.plot.features(bpfast.Network((6, 1)), (2, 2))
    with pytest.raises(ValueError, match="fitted estimator"):
        bpfast.plot.loss_curve(bpfast.MLPRegressor())
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"bpfast\[plot\]"):
        bpfast.plot.features(bpfast.Network((6, 1)), (2, 3))
