"""A table's step costs the rows used, and many weights share their update's code."""

import pickle

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph import nn
from symgraph.nn import optimizers
from symgraph.nn.run_folder import RunFolder
from symgraph.tensor.outlining import outlined
from tests.helpers import tune

COUNT = 50_000
IDS = [
    np.array(x)
    for x in ([[3, 7, 3], [COUNT - 1, 3, 0]], [[8, -1, COUNT - 1]], np.zeros((0, 3), int), [[7, 7, 7]])
]


def trained(optimizer, mode, as_dense=False):
    """The table after a step on each of IDS, with two lookups in it; and the step."""
    start = np.random.default_rng(0).normal(size=(COUNT, 16))
    table, ids = sg.shared(start, shape=start.shape), T.lmatrix()
    gradient = T.grad(T.sum(T.sin(table[ids])) + T.sum(table[ids[:, 0]] ** 2), table)
    gradient = T.switch(T.isnan(gradient), 0, gradient) if as_dense else gradient
    step = sg.function([sg.In(ids, symbolic_axes={0: 4})], [], mode, optimizer.updates([gradient], [table]))
    for batch in IDS:
        step(batch)
    return table.get_value(), step


@pytest.mark.parametrize(
    ("build", "is_by_rows"),
    [
        (lambda: nn.SGD(0.1, clip_value=1.5, clip_norm=6), True),
        (lambda: nn.Adagrad(0.1), True),
        (lambda: nn.SGD(0.1, momentum=0.5), False),
        (lambda: nn.SGD(0.1, weight_decay=0.1), False),
        (lambda: nn.Adam(0.1), False),
    ],
)
def test_only_the_rows_used_are_touched_where_that_equals_the_dense_step(build, is_by_rows):
    found, step = trained(build(), "llvm" if is_by_rows else "numpy")
    np.testing.assert_allclose(found, trained(build(), "numpy", as_dense=True)[0], 1e-12)
    assert not is_by_rows or (step.stats.scratch_bytes < found.nbytes / 20 and step.stats.host_calls == 0)


def test_lazy_adam_moves_a_row_and_its_averages_only_when_it_is_used(mode):
    table, (mean, square) = np.random.default_rng(0).normal(size=(COUNT, 16)), np.zeros((2, COUNT, 16))
    for t, ids in enumerate(IDS, 1):
        gradient, rows = np.zeros_like(table), np.unique(ids % COUNT)
        np.add.at(gradient, ids, np.cos(table[ids]))
        np.add.at(gradient, ids[:, 0], 2 * table[ids[:, 0]])
        g = gradient[rows] + 0.01 * table[rows]
        mean[rows], square[rows] = 0.9 * mean[rows] + 0.1 * g, 0.999 * square[rows] + 0.001 * g**2
        table[rows] -= 0.1 * mean[rows] / (1 - 0.9**t) / (np.sqrt(square[rows] / (1 - 0.999**t)) + 1e-8)
    found, step = trained(nn.LazyAdam(0.1, weight_decay=0.01), mode)
    np.testing.assert_allclose(found, table, 1e-10)
    assert step.stats.scratch_bytes < found.nbytes / 20


def fit_table(size=4, accumulate=1, optimizer=nn.LazyAdam, **options):
    """The trainer, after two epochs on ids that repeat within a batch and across batches."""
    rng = np.random.default_rng(0)
    ids, y = rng.integers(COUNT - 9, COUNT, (8, 3)), rng.integers(2, size=(8, 3))
    net = nn.Sequential([nn.Embedding(COUNT, 16), nn.Dense(16, 2)], seed=0)
    trainer = nn.Trainer(net, optimizer=optimizer(0.01, clip_norm=1), progress=False, **options)
    trainer.fit(ids, y, 2, size, mask=rng.random((8, 3)) < 0.8, accumulate=accumulate)
    return trainer


@pytest.mark.parametrize(("optimizer", "mode"), [(nn.LazyAdam, "llvm"), (nn.Adagrad, "numpy")])
@pytest.mark.parametrize(("size", "accumulate"), [(4, 1), (2, 2)])
def test_the_trainer_steps_an_embedding_by_rows(optimizer, mode, size, accumulate, monkeypatch):
    tune(monkeypatch, thread_gap_bytes=0)  # so that the scratch counts only what holds values
    trainer = fit_table(size, accumulate, optimizer, mode=mode)
    monkeypatch.setattr(optimizers, "_FEWEST_ROWS", COUNT + 1)
    found, dense = (x.net[0].W.get_value() for x in (trainer, fit_table(4, 1, optimizer, mode="numpy")))
    np.testing.assert_allclose(found, dense, atol=1e-5)
    functions, accumulator = list(trainer._engine.steps.values()), trainer._engine._accumulator
    if accumulator:
        functions.append(accumulator.update)
        assert list(accumulator.sums) == [(x,) for x in trainer.net[1].parameters]
    assert all(f.stats.scratch_bytes < found.nbytes / 20 for f in functions)


def test_a_generators_steps_do_not_copy_the_table():
    net = nn.Sequential([nn.Embedding(COUNT, 16), nn.Dense(16, 2)], seed=0)
    trainer = nn.Trainer(net, optimizer=nn.LazyAdam(), mode="numpy", progress=False)
    trainer.fit(([[1, 2]], [[0, 1]]) for _ in range(2))
    assert [list(x.updates) for x in trainer.inspect().values()] == [[], ["W", "b"]]


def fit_like_layers(optimizer, mode="numpy", run_dir=None, epochs=4, accumulate=1):
    """The first layers train late and the last ones stop early, so stacks are mixed and used in part."""
    net = nn.Sequential([nn.Dense(3, 3, "tanh", dtype="float64") for _ in range(10)], seed=0)
    net[:2].freeze()

    def change_layers(trainer):
        net[:2].frozen, net[3:].frozen = False, trainer.epoch == 2
        net[9].frozen = trainer.epoch > 1

    X = np.random.default_rng(0).normal(size=(4, 3))
    trainer = nn.Trainer(net, "mse", optimizer, run_dir, mode=mode, progress=False)
    size, resume = 4 // accumulate, bool(run_dir)
    trainer.fit(X, X, epochs, size, resume=resume, accumulate=accumulate, callbacks=change_layers)
    return np.concatenate([x.get_value().ravel() for x in net.variables().values()])


@pytest.mark.parametrize(
    ("build", "accumulate"),
    [
        (lambda: nn.Adam(0.1, clip_norm=0.1), 1),
        (lambda: nn.AdamW(0.1, weight_decay=0.5), 2),
        (lambda: nn.SGD(0.1), 1),
    ],
)
def test_like_weights_are_updated_together_as_they_are_apart(build, accumulate, monkeypatch, tmp_path):
    monkeypatch.setattr(RunFolder, "_draw", lambda *_: None)  # which would be most of the test
    together = fit_like_layers(optimizer := build(), accumulate=accumulate)
    assert len(optimizer._rows) == 20
    for epochs in (1, 3, 4):  # a resumed run stacks them otherwise
        resumed = fit_like_layers(build(), run_dir=tmp_path, epochs=epochs, accumulate=accumulate)
    assert resumed.tolist() == together.tolist()
    monkeypatch.setattr(optimizers, "_FEWEST_STACKED", 100)
    np.testing.assert_allclose(together, fit_like_layers(build()), 1e-9)


def test_functions_on_overlapping_weights_keep_one_set_of_slots(mode):
    weights, optimizer = [sg.shared(np.zeros(2), shape=(2,)) for _ in range(9)], nn.SGD(1, momentum=0.5)
    slope = sg.shared(np.array([1.0, 2.0]))
    chosen = [weights[:1], weights[:5], weights[::-2], weights[4:5]]
    steps = [sg.function([], [], mode, optimizer.updates([slope] * len(xs), xs)) for xs in chosen]
    for step in steps * 2:
        step()
    counts = [2 * sum(x in xs for xs in chosen) for x in weights]
    moved = [sum(2 - 0.5**k for k in range(count)) for count in counts]
    assert [x.get_value().tolist() for x in weights] == [[-x, -2 * x] for x in moved]


def test_the_graph_of_an_update_has_one_formula_for_like_weights():
    weights = [sg.shared(np.ones(32, "float32"), shape=(32,)) for _ in range(60)]
    step = sg.function([], [], "llvm", nn.Adam(0.1).updates(weights, weights))
    step()
    assert step.explain("graph").count("Sqrt") == 2
    assert [x.get_value()[-1] for x in weights] == pytest.approx([0.9] * 60)


@pytest.mark.parametrize(
    "build",
    [lambda: nn.AdamW(0.1), lambda: nn.RMSProp(0.1, momentum=0.5, weight_decay=0.1), lambda: nn.Adagrad(0.1)],
)
def test_a_shared_formula_gives_the_bits_of_the_code_in_line(build, monkeypatch, mode):
    slopes = np.array([0, 1, -3, 1e-30, 1e30, 1e-42, 0.1, -7, 2, 5, 1e-3])

    def run(most_inlined):
        monkeypatch.setattr(optimizers, "_MOST_INLINED", most_inlined)
        gradients = [slopes.astype("float32"), slopes.astype("float32")[::-1], np.float64(2)]
        weights = [sg.shared(np.ones_like(g), shape=g.shape) for g in gradients]
        step = sg.function([], [], mode, build().updates([sg.shared(g) for g in gradients], weights))
        step(), step()
        return [x.get_value().tolist() for x in weights]

    assert run(0) == run(100)


def test_the_code_for_an_update_does_not_grow_with_the_number_of_weights():
    weights = [sg.shared(np.ones(32, "float32")) for _ in range(optimizers._MOST_INLINED + 1)]
    step = sg.function([], [], "llvm", nn.Adagrad(0.1).updates(weights, weights))
    step()
    assert step.explain("graph").count("Outlined") > len(weights) > step.explain("source").count("llvm.sqrt")
    assert weights[-1].get_value() == pytest.approx(0.9)


def test_an_outlined_function_has_derivatives_and_pickles(mode):
    def plain(x, scale):
        inner = T.exp(-abs(x) * T.sqrt(scale)) + T.switch(x > 0, x * x, -0.0)
        return [T.tanh(inner * inner + 3) / (inner + 2) - x, inner - inner.mean()]

    x, scale, rows = T.dvector(), T.dscalar(), T.dmatrix()
    results = []
    for f in (plain, outlined(plain)):
        first, second = f(x, scale)
        cost = T.sum(first * second)
        batched = sg.vmap(lambda row, f=f: f(row, scale)[0])(rows)
        outputs = [first, *T.grad(cost, [x, scale]), T.Rop(first, x, x), batched]
        run = pickle.loads(pickle.dumps(sg.function([x, scale, rows], outputs, mode)))
        results.append(np.hstack([y.ravel() for y in run([-1, 0.5, 2], 3, np.eye(2))]))
    np.testing.assert_allclose(*results, 1e-12)
