"""PyTorch as the oracle: its modules, its optimisers and its autograd."""

import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import twin
from samples import assert_same_model, make, mlp, weights_of

import bpfast

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
X, y = make(rows=100, inputs=6)
LABELS = (y + 5) // 10
MODERN = {"activation": "gelu", "layer_norm": True, "residual": True}


def network(sizes=(6, 12, 12, 9, 9, 3), **settings):
    net = bpfast.Network(sizes, init="uniform", init_scale=0.4, random_state=0, **settings)
    for array in net.gains + net.shifts:
        array += np.linspace(-0.2, 0.3, len(array))
    return net


def in_our_order(module, read=lambda parameter: parameter):
    return [read(parameter).detach().numpy().T for parameter in module.parameters()]


@pytest.mark.parametrize("hidden", twin.HIDDEN)
@pytest.mark.parametrize("output", twin.OUTPUTS)
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_a_network_goes_to_torch_and_back(hidden, output, precision):
    settings = MODERN | {"activation": hidden, "output_activation": output, "precision": precision}
    net, stream = network(**settings), torch.get_rng_state()
    module = bpfast.to_torch(net)
    outputs = module(torch.tensor(X.astype(precision))).detach().numpy()
    np.testing.assert_allclose(
        outputs, net.predict(X), rtol=0, atol=300 * np.finfo(precision).eps * outputs.max()
    )
    again = bpfast.from_torch(pickle.loads(pickle.dumps(module)))
    np.testing.assert_array_equal(again.predict(X), net.predict(X), strict=True)
    assert torch.equal(stream, torch.get_rng_state())


def test_the_copies_share_no_memory():
    net = network()
    module = bpfast.to_torch(net)
    again, before = bpfast.from_torch(module), weights_of(net)
    for parameter in module.parameters():
        parameter.data.zero_()
    assert np.array_equal(weights_of(net), before)
    assert np.array_equal(weights_of(again), before)


def test_a_usual_module_comes_over():
    block = nn.Sequential(nn.Linear(6, 8, bias=False), nn.LayerNorm(8), nn.SiLU(), nn.Dropout(0.3))
    module = nn.Sequential(block, nn.Linear(8, 5), nn.LayerNorm(5, bias=False), nn.Linear(5, 3))
    logits = module.eval()(torch.tensor(X).float()).detach()
    np.testing.assert_allclose(bpfast.from_torch(module).predict(X), logits, atol=1e-5)
    classifier = bpfast.from_torch(module, loss="cross_entropy")
    np.testing.assert_allclose(classifier.predict(X), logits.softmax(1), atol=1e-5)


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    module = nn.Linear(3, 3)
    module.register_forward_hook(lambda *arguments: 2 * arguments[2])
    return module


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        ([nn.BatchNorm1d(3)], r"module\[1\] \(BatchNorm1d\)"),
        ([Scaled(3, 3)], "Scaled"),
        ([hooked()], "hook"),
        ([nn.GELU("tanh")], "approximate='tanh'"),
        ([nn.LeakyReLU(0.2)], "negative_slope=0.2"),
        ([nn.LayerNorm(3, eps=1e-3)], "eps=0.001"),
        ([nn.ReLU(), nn.LayerNorm(3)], r"LayerNorm\) is out of place"),
        ([nn.ReLU(), nn.Tanh()], r"Tanh\) is out of place"),
        ([nn.LayerNorm(3), nn.Linear(3, 3)], "every hidden layer or none"),
        ([nn.Softmax(1)], "Softmax cannot follow a hidden layer"),
        ([nn.Linear(3, 3)] * 2, "shares its weights"),
        ([nn.Linear(4, 3)], r"weights\[1\] has 4 rows"),
    ],
)
def test_anything_else_is_refused_by_name(middle, message):
    with pytest.raises(ValueError, match=message):
        bpfast.from_torch(nn.Sequential(nn.Linear(2, 3), *middle, nn.Linear(3, 1)))


def train_in_torch(module, epochs, batch, rate, decay, warmup, clip, average, smoothing, betas):
    matrices = [p for p in module.parameters() if p.ndim == 2]
    vectors = [p for p in module.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, rate, betas)
    steps = epochs * math.ceil(len(X) / batch)
    rise = warmup * steps

    def factor(t):
        if t < rise:
            return min(1, (t + 1) / rise)
        return (1 + math.cos(math.pi * (t - rise) / (steps - rise))) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    swa = torch.optim.swa_utils
    mean = swa.AveragedModel(module, multi_avg_fn=swa.get_ema_multi_avg_fn(average))
    for _ in range(epochs):
        for x, t in zip(
            torch.tensor(X).split(batch), torch.tensor(LABELS).split(batch), strict=True
        ):
            optimizer.zero_grad()
            functional.cross_entropy(module(x), t, label_smoothing=smoothing).backward()
            nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
            schedule.step()
            mean.update_parameters(module)
    return mean.module


@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("door", ["Network", "MLPClassifier"])
def test_several_epochs_of_everything_agree_with_torch(door, hold):
    shared = {"solver": "adamw", "batch_size": 16, "weight_decay": 0.1, "warmup": 0.2}
    shared |= {"clip_norm": 0.5, "average": 0.9, "label_smoothing": 0.1, "shuffle": False}
    if door == "Network":
        model = net = network(output_activation="softmax", loss="cross_entropy", **MODERN)
    else:
        model = mlp(bpfast, hidden_layer_sizes=(12, 12), max_iter=1, **MODERN).fit(X, LABELS)
        net = model.network_
    module = train_in_torch(
        bpfast.to_torch(model)[:-1], 5, 16, 0.01, 0.1, 0.2, 0.5, 0.9, 0.1, (0.8, 0.95)
    )
    if door == "Network":
        net.train(
            hold(X),
            LABELS,
            epochs=5,
            learning_rate=0.01,
            betas=(0.8, 0.95),
            schedule="cosine",
            **shared,
        )
    else:
        model.set_params(warm_start=True, max_iter=5, alpha=0, learning_rate="cosine", **shared)
        model.set_params(learning_rate_init=0.01, beta_1=0.8, beta_2=0.95).fit(hold(X), LABELS)
    for ours, theirs in zip(net.parameters.values(), in_our_order(module), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9)


@pytest.mark.parametrize("hidden", twin.HIDDEN)
@pytest.mark.parametrize("output", twin.OUTPUTS)
@pytest.mark.parametrize("layers", [{}, MODERN], ids=["plain", "modern"])
def test_backward_and_jacobian_are_autograds(hidden, output, layers, random):
    net = network(**layers | {"activation": hidden, "output_activation": output})
    module, x, outer = (
        bpfast.to_torch(net),
        torch.tensor(X, requires_grad=True),
        random.randn(100, 3),
    )
    module(x).backward(torch.tensor(outer))
    gradients, input_gradient = net.backward(X, outer)
    assert list(gradients) == list(net.parameters)
    expected = [*in_our_order(module, lambda parameter: parameter.grad), x.grad]
    for ours, theirs in zip([*gradients.values(), input_gradient], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)
    slopes = torch.autograd.functional.jacobian(lambda x: module(x).sum(0), x).transpose(0, 1)
    np.testing.assert_allclose(net.jacobian(X), slopes, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("solver", ["adamw", "muon"])
def test_steps_on_ones_own_loss_are_torchs(solver):
    net = network(output_activation="identity", **MODERN)
    module, start = bpfast.to_torch(net), weights_of(net)
    *hidden, last = (p for p in module.parameters() if p.ndim == 2)
    vectors = {"params": [p for p in module.parameters() if p.ndim == 1], "weight_decay": 0}
    optimizers = [torch.optim.AdamW([{"params": [last]}, vectors], 0.01, weight_decay=0.1)]
    extra = {"adjust_lr_fn": "match_rms_adamw"} if solver == "muon" else {}
    kind = torch.optim.Muon if solver == "muon" else torch.optim.AdamW
    optimizers.append(kind(hidden, 0.01, weight_decay=0.1, **extra))
    for _ in range(4):
        net.step(X, 4 * net.predict(X) ** 3, solver, 0.01, weight_decay=0.1)
        module.zero_grad()
        (module(torch.tensor(X)) ** 4).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    theirs = bpfast.from_torch(module)
    if solver == "adamw":
        assert_same_model(net, theirs, 1e-10)
    else:  # PyTorch orthogonalises in bfloat16
        moved = np.linalg.norm(weights_of(theirs) - start)
        assert np.linalg.norm(weights_of(net) - weights_of(theirs)) < 0.05 * moved
    assert net.loss_curve == []
