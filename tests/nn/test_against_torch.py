"""From equal weights, twenty steps give PyTorch's losses and weights."""

import numpy as np
import pytest

from symgraph import nn

torch = pytest.importorskip("torch")
F, M = torch.nn.functional, torch.nn


class Outputs(M.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x):
        return self.recurrent(x)[0]


def paired(ours, theirs):
    """Each of our variables, PyTorch's tensor for it, and whether that is transposed."""
    if isinstance(theirs, Outputs):
        names = {"W": "weight_ih_l", "U": "weight_hh_l", "b": "bias_ih_l", "d": "bias_hh_l"}
        if isinstance(ours, nn.LSTM):  # PyTorch's second bias is redundant there
            for depth in range(ours.layers):
                getattr(theirs.recurrent, f"bias_hh_l{depth}").requires_grad_(False).zero_()
        return [
            (x, getattr(theirs.recurrent, names[key[0]] + key[1]), True) for key, x in ours.weights.items()
        ]
    names = {"W": "weight", "b": "bias", "gamma": "weight", "beta": "bias"}
    names |= {"mean": "running_mean", "variance": "running_var"}
    variables = (ours.weights | ours.state).items()
    return [(x, getattr(theirs, names[key]), isinstance(ours, nn.Dense)) for key, x in variables]


def compare(layers, x, y, loss, their_loss, optimizer, their_optimizer, before_step=lambda model: None):
    net, model = nn.Sequential([ours for ours, _ in layers], seed=0), M.Sequential(*(x for _, x in layers))
    pairs = [pair for ours, theirs in layers for pair in paired(ours, theirs)]
    for ours, theirs, is_transposed in pairs:
        theirs.data.copy_(torch.tensor(ours.get_value().T if is_transposed else ours.get_value()))
    stepper, losses = their_optimizer(model.parameters()), []
    for _ in range(20):
        stepper.zero_grad()
        value = their_loss(model(torch.tensor(x)), torch.tensor(y))
        value.backward()
        before_step(model)
        stepper.step()
        losses.append(value.item())
    history = nn.Trainer(net, loss, optimizer, progress=False).fit(x, y, epochs=20, batch_size=len(x))
    assert losses[-1] < 0.99 * losses[0]
    np.testing.assert_allclose(history.loss, losses, rtol=2e-5)
    for ours, theirs, is_transposed in pairs:
        value = ours.get_value().T if is_transposed else ours.get_value()
        np.testing.assert_allclose(value, theirs.detach(), rtol=1e-4, atol=5e-6, err_msg=ours.name)
    np.testing.assert_allclose(net.predict(x), model.eval()(torch.tensor(x)).detach(), rtol=1e-4, atol=1e-5)


def momentum():
    return nn.SGD(0.05, 0.9), lambda weights: torch.optim.SGD(weights, 0.05, 0.9)


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def dense(inputs, outputs):
    return nn.Dense(inputs, outputs), M.Linear(inputs, outputs)


def test_dense_activations_and_normalisations(rng):
    layers = [dense(5, 8), (nn.BatchNorm(8), M.BatchNorm1d(8))]
    for name in ("GELU", "ELU", "SELU", "SiLU", "LeakyReLU", "Tanh", "Softplus", "ReLU", "Sigmoid"):
        layers.append((getattr(nn, name)(), getattr(M, name)()))
    layers += [(nn.LayerNorm(8), M.LayerNorm(8)), dense(8, 3), (nn.Softmax(), M.Softmax(-1))]
    x, y = normal(rng, 16, 5), rng.integers(3, size=16)
    compare(layers, x, y, "cross_entropy", lambda p, y: F.nll_loss(p.log(), y), *momentum())


def test_convolution_and_pooling(rng):
    layers = [
        (nn.Conv2D(2, 4, 3, padding="same"), M.Conv2d(2, 4, 3, padding="same")),
        (nn.BatchNorm(4), M.BatchNorm2d(4)),
        (nn.MaxPool2D(3, 2, 1), M.MaxPool2d(3, 2, 1)),
        (nn.Conv2D(4, 3, (3, 2), (2, 1), (1, 0)), M.Conv2d(4, 3, (3, 2), (2, 1), (1, 0))),
        (nn.AvgPool2D(2, padding=1), M.AvgPool2d(2, padding=1)),
        (nn.Flatten(), M.Flatten()),
        dense(18, 2),
    ]
    x, y = normal(rng, 6, 2, 11, 9), rng.random((6, 2), "float32")
    compare(layers, x, y, "binary_cross_entropy", F.binary_cross_entropy_with_logits, *momentum())


def test_global_pooling_maxout_and_one_hot_labels(rng):
    layers = [
        (nn.Conv2D(2, 6, 3, bias=False), M.Conv2d(2, 6, 3, bias=False)),
        (nn.Activation("softsign"), M.Softsign()),
        (nn.GlobalAvgPool2D(), M.Sequential(M.AdaptiveAvgPool2d(1), M.Flatten())),
        (nn.Maxout(2), M.MaxPool1d(2)),
    ]
    x, y = normal(rng, 6, 2, 5, 4), np.eye(3, dtype="float32")[rng.integers(3, size=6)]
    compare(layers, x, y, "cross_entropy", F.cross_entropy, *momentum())


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_embedding_and_recurrent_layers(kind, rng):
    layers = [
        (nn.Embedding(7, 4), M.Embedding(7, 4)),
        (getattr(nn, kind)(4, 5, 2), Outputs(getattr(M, kind)(4, 5, 2, batch_first=True))),
        dense(5, 7),
    ]
    x, y = rng.integers(7, size=(2, 4, 6))
    compare(layers, x, y, "cross_entropy", lambda z, y: F.cross_entropy(z.transpose(1, 2), y), *momentum())


OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adam", {"weight_decay": 0.1}),
    ("AdamW", {"weight_decay": 0.1}),
]


def regression(rng):
    layers = [dense(4, 5), (nn.Tanh(), M.Tanh()), dense(5, 2)]
    return layers, normal(rng, 8, 4), normal(rng, 8, 2), "mse", F.mse_loss


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_optimisers(name, options, rng):
    ours, theirs = getattr(nn, name)(0.02, **options), getattr(torch.optim, name)
    compare(*regression(rng), ours, lambda weights: theirs(weights, 0.02, **options))


@pytest.mark.parametrize("centered", [True, False])
def test_rmsprop_where_eps_does_not_matter(centered, rng):
    options = {"momentum": 0.5, "eps": 0, "centered": centered}
    ours = nn.RMSProp(0.002, 0.9, **options)
    compare(*regression(rng), ours, lambda weights: torch.optim.RMSprop(weights, 0.002, 0.9, **options))


def test_clipping(rng):
    def clip(model):
        M.utils.clip_grad_value_(model.parameters(), 0.2)
        M.utils.clip_grad_norm_(model.parameters(), 0.5)

    ours = nn.SGD(0.1, clip_value=0.2, clip_norm=0.5)
    compare(*regression(rng), ours, lambda weights: torch.optim.SGD(weights, 0.1), clip)
