"""Whole training steps, the trainer and TSNE in mode="cuda", against other modes."""

import numpy as np
import pytest

import symgraph as sg
from benchmarks import programs, systems
from symgraph import nn
from symgraph.manifold import TSNE
from symgraph.manifold.methods import choose_method
from tests.backends.conftest import IS_SIMULATED
from tests.helpers import assert_same


def losses(workload, mode):
    with sg.config.change_flags(mode=mode):
        step = systems.symgraph()(workload)
        return [step() for _ in range(2)]


def test_the_tsne_step(small_is_large):
    workload = programs.make("tsne", 18)
    assert_same(losses(workload, "cuda"), losses(workload, "numpy"), slack=20)


@pytest.mark.skipif(IS_SIMULATED, reason="too large for the simulator")
@pytest.mark.parametrize("name", programs.SUITES["steps"])
def test_each_benchmark_at_full_size(watcher, name):
    workload = programs.make(name)
    np.testing.assert_allclose(losses(workload, "cuda"), losses(workload, "llvm"), rtol=1e-3)


def _mlp():
    return [nn.Dense(6, 7, "relu"), nn.Dropout(0.2), nn.Dense(7, 3)], (6,)


def _conv_net():
    return [nn.Conv2D(1, 5, 2, activation="relu"), nn.MaxPool2D(2), nn.Flatten(), nn.Dense(5, 3)], (1, 3, 3)


def _gru():
    return [nn.GRU(2, 3), nn.Flatten(), nn.Dense(6, 3)], (2, 2)


def _trainer(layers, mode, run_dir=None):
    net = nn.Sequential([*layers()[0], nn.Softmax()], seed=0)
    return nn.Trainer(net, "cross_entropy", nn.SGD(0.1, momentum=0.5), run_dir, mode=mode)


def _fit(trainer, layers, epochs, **options):
    X = np.random.default_rng(0).standard_normal((4, *layers()[1]), "float32")
    trainer.fit(X, np.arange(4) % 3, epochs=epochs, batch_size=4, **options)
    return [x.get_value() for x in trainer.net.parameters]


@pytest.mark.parametrize("layers", [_mlp, _conv_net, _gru])
def test_the_trainer(small_is_large, layers):
    ours, oracle = (_fit(_trainer(layers, mode), layers, 2) for mode in ("cuda", "numpy"))
    assert_same(ours, oracle, slack=20)


def test_a_checkpoint_moves_between_the_cpu_and_the_gpu(gpu, tmp_path):
    for epochs, mode in enumerate(["llvm", "cuda", "llvm"], 1):
        weights = _fit(_trainer(_mlp, mode, tmp_path), _mlp, epochs, resume=True)
    assert_same(weights, _fit(_trainer(_mlp, "llvm"), _mlp, 3), slack=20)


@pytest.mark.parametrize("method", ["exact", "sparse"])
def test_the_estimator(gpu, rng, method):
    X = rng.standard_normal((6, 2))
    options = {"perplexity": 2, "method": method, "random_state": 0, "callbacks_every_iters": 2}
    maps = [
        TSNE(**options, callbacks=lambda *_: True, mode=mode).fit_transform(X) for mode in ("cuda", "llvm")
    ]
    assert_same(*maps, slack=100)


def test_the_estimator_needs_no_fft(watcher):
    assert choose_method("auto", 50_000, 2, False, is_on_host=False) == "sparse"
    with pytest.raises(ValueError, match="has no FFT"):
        TSNE(perplexity=2, method="fft", mode="cuda").fit(np.eye(9))
