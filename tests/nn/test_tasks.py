"""Several inputs and outputs, weights, labels, groups and accumulation."""

import csv
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_expit, log_softmax

import symgraph.tensor as T
from symgraph import nn
from symgraph.nn.run_folder import RunFolder
from tests.nn import tagger

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 4))
Y, WEIGHTS = X[:, :3].argmax(1), RNG.random(20)
NAMES = np.array(["cat", "dog", "eel"])


def trainer_of(net=None, loss="cross_entropy", optimizer=None, **options):
    net = net or nn.Dense(4, 3, seed=0, dtype="float64")
    return nn.Trainer(net, loss, optimizer or nn.SGD(1), **{"progress": False, "mode": "numpy"} | options)


def assert_close(found, expected, tolerance=1e-9):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=name)


class Pair(nn.Layer):
    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Dense(4, n, seed=n, dtype="float64") for n in (3, 1))

    def forward(self, x, context):
        return self.left(x[0]), self.right(x[1])


def test_each_output_has_its_own_loss_and_the_total_is_their_weighted_sum():
    trainer, y = tagger.trainer(), tagger.Y
    tagger.fit(trainer)
    out, scores = trainer.net.predict(tagger.X, 4, mode="numpy"), trainer.evaluate(tagger.X, y, 4)
    assert trainer.net.classes == {"tags": ["noun", "other", "verb"], "is_spam": ["ham", "spam"]}
    assert out["both"].shape == (23, 6)
    wanted = 0.9 * (y["tags"][..., None] == trainer.net.classes["tags"]) + 0.1 / 3
    tags = -(wanted * log_softmax(out["tags"], -1)).sum(-1)[y["tags"] != "-"].mean()
    spam, p = 0.9 * (y["is_spam"] == "spam") + 0.05, out["is_spam"][:, 0]
    spam = -(spam * np.log(p) + (1 - spam) * np.log(1 - p)).mean()
    errors = abs(out["size"][:, 0] - y["size"])
    size = np.nanmean(errors**2)
    assert scores[:4] == pytest.approx((tags + spam + 0.3 * size, tags, spam, size))
    assert (scores.size_mae, scores["size_worst"]) == pytest.approx((np.nanmean(errors), np.nanmax(errors)))
    assert pickle.loads(pickle.dumps(scores)).figures == scores.figures


def test_accumulated_batches_equal_one_large_batch_in_native_code_too():
    expected = tagger.fit(tagger.trainer(), 10, 1)
    assert_close(tagger.fit(tagger.trainer()), expected)
    assert_close(tagger.fit(tagger.trainer(mode="llvm")), expected)


@pytest.mark.parametrize("stop_at", [2, 3, 4])
def test_a_run_with_every_option_resumes_to_the_same_bits(stop_at, tmp_path, monkeypatch):
    monkeypatch.setattr("symgraph.nn.run_folder.RunFolder._draw", lambda *_: None)
    tagger.fit(tagger.trainer(tmp_path), stop_at=stop_at)
    assert tagger.fit(tagger.trainer(tmp_path), resume=True) == tagger.fit(tagger.trainer())
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert len(rows) == 3 and all(0 < float(row["validation_tags_f1"]) < 1 for row in rows)
    best = nn.load(tmp_path / "best.safetensors")
    assert best.classes["is_spam"] == ["ham", "spam"]
    assert best.predict(tagger.X, mode="numpy")["tags"].shape == (23, 3, 3)


def test_a_checkpoint_of_version_3_resumes():
    path = Path(__file__).parents[1] / "fixtures/tagger_v3.safetensors"
    assert_close(tagger.fit(tagger.trainer(), resume=path), tagger.fit(tagger.trainer()))
    assert nn.load(path).classes["tags"] == ["noun", "other", "verb"]


def test_a_generator_may_write_each_batch_over_the_last():
    def batches():
        x, y = np.empty((5, 4)), np.empty(5, "int64")
        for start in range(0, 20, 5):
            x[:], y[:] = X[start : start + 5], Y[start : start + 5]
            yield x, y

    assert trainer_of().fit(batches(), accumulate=4).loss == pytest.approx(trainer_of().fit(X, Y).loss)


@pytest.mark.parametrize("where", [0, 19])
def test_an_accumulated_step_that_fails_changes_nothing(where):
    def build():
        return trainer_of(nn.Sequential([nn.BatchNorm(4), nn.Dense(4, 3)], seed=0))

    trainer, fresh, spoiled = build(), build(), X.copy()
    spoiled[where] = np.nan
    with pytest.raises(nn.DivergedError, match="step 1"):
        trainer.fit(spoiled, Y, batch_size=5, accumulate=4, shuffle=False)
    for one in (trainer, fresh):
        one.fit(X, Y, batch_size=5, accumulate=4)
    assert np.array_equal(trainer.net.predict(X, mode="numpy"), fresh.net.predict(X, mode="numpy"))


def test_tuples_in_every_form_of_data_and_validation():
    x, y = (X, -X), (Y, X[:, 0])

    def fit(*data, validation):
        trainer = trainer_of(Pair(), ("cross_entropy", "mse"), nn.SGD(0.1), loss_weights=(1, 2))
        return trainer.fit(*data, validation=validation).figures

    expected = fit(x, y, validation=(x, y))
    assert expected["loss"][0] == pytest.approx(
        expected["output_0_loss"][0] + 2 * expected["output_1_loss"][0]
    )
    for validation in ([(x, y)], ((x, y), (x, y)), (x, y, None, np.ones(20))):
        assert_close(fit([(x, y)], validation=validation), expected)
    net = Pair()
    assert "(?, 3), (?, 1)" in net.summary(((4,), (4,))) == net.summary(x)
    assert "(?, ?, 3), (?, 1)" in tagger.Tagger().summary({"ids": (None,), "table": (2,)})
    found = trainer_of(net, ("cross_entropy", None)).inspect(x, Y)
    assert found["pair_1"].output[1].shape == (20, 1) and not found["dense_2"].gradients["W"].any()
    assert list(nn.time_layers(net, x, repeats=1, mode="numpy")) == ["pair_1", "dense_1", "dense_2"]


def test_a_function_takes_outputs_and_targets_whole_if_they_do_not_pair_off():
    def gaussian(output, y):
        mean, log_scale = output[0][:, 0], output[1][:, 0]
        return T.mean(log_scale + (y - mean) ** 2 * T.exp(-2 * log_scale))

    net = Pair()
    mean, log_scale = (part[:, 0] for part in net.predict((X, X), mode="numpy"))
    expected = np.mean(log_scale + (WEIGHTS - mean) ** 2 * np.exp(-2 * log_scale))
    assert trainer_of(net, gaussian).evaluate((X, X), WEIGHTS, 7).loss == pytest.approx(expected)
    trainer = trainer_of(net.right, lambda out, y: T.mean(out[:, 0] * y["a"] * y["b"]))
    assert trainer.evaluate(X, {"b": Y, "a": WEIGHTS}, 7).loss == pytest.approx(
        np.mean(log_scale * Y * WEIGHTS)
    )


def test_a_frame_among_several_inputs_is_read_by_name(tmp_path):
    frame, net = pd.DataFrame(X, columns=list("abcd")), Pair()
    trainer_of(net, ("cross_entropy", None)).fit((frame, X), pd.Series(NAMES[Y], dtype="category"))
    net.save(tmp_path / "net")
    loaded = nn.load(tmp_path / "net")
    found, expected = (
        loaded.predict((frame[list("dcba")], X), mode="numpy"),
        net.predict((X, X), mode="numpy"),
    )
    assert np.array_equal(found[0], expected[0]) and loaded.classes == list(NAMES)


@pytest.mark.parametrize("y", [Y, np.eye(3)[Y], NAMES[Y], list(NAMES[Y])], ids=range(4))
def test_weights_multiply_the_losses_as_in_keras(y, mode):
    trainer = trainer_of(mode=mode)
    W, logs = trainer.net.W.get_value(), log_softmax(trainer.net.predict(X, mode="numpy"), 1)
    class_weight = {"dog": 5} if isinstance(y[0], str) else {1: 5}
    history = trainer.fit(X, y, sample_weight=WEIGHTS, class_weight=class_weight, validation=(X, y))
    weights = WEIGHTS * np.where(Y == 1, 5, 1)
    assert history.loss[0] == pytest.approx(np.mean(-weights * logs[range(20), Y]))
    assert history.accuracy[0] == pytest.approx(np.mean(logs.argmax(1) == Y))
    slope = X.T @ (weights[:, None] * (np.exp(logs) - np.eye(3)[Y])) / 20
    np.testing.assert_allclose(trainer.net.W.get_value(), W - slope)
    assert history.validation_loss[0] == pytest.approx(trainer.evaluate(X, y).loss)


def test_rows_that_are_held_out_keep_their_sample_weights_and_take_no_class_weights():
    trainer = trainer_of()
    history = trainer.fit(X, Y, validation=0.25, shuffle=False, sample_weight=WEIGHTS, class_weight={0: 9})
    expected = trainer.evaluate(X[15:], Y[15:], sample_weight=WEIGHTS[15:])
    assert history.validation_loss[0] == pytest.approx(expected.loss)


def test_balanced_weights_of_a_binary_net():
    trainer, y = trainer_of(nn.Dense(4, 1, dtype="float64"), "binary_cross_entropy"), np.arange(20) < 4
    z = trainer.net.predict(X, mode="numpy")[:, 0]
    expected = -(log_expit(z[y]).mean() + log_expit(-z[~y]).mean()) / 2
    assert trainer.fit(X, y, class_weight="balanced").loss[0] == pytest.approx(expected)


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_segmentation_with_an_ignored_label_class_weights_and_smoothing(activation, mode):
    rng = np.random.default_rng(1)
    images, labels = rng.normal(size=(5, 2, 3, 3)), rng.choice([0, 1, 2, 255], (5, 3, 3))
    net = nn.Conv2D(2, 3, 1, activation=activation, seed=0, dtype="float64")
    trainer = trainer_of(net, optimizer=nn.SGD(0), ignore_label=255, label_smoothing=0.2, mode=mode)
    scores, counts = np.moveaxis(net.predict(images, mode="numpy"), 1, -1), labels != 255
    logs, kept = (np.log(scores) if activation else log_softmax(scores, -1))[counts], labels[counts]
    losses = -0.8 * logs[range(len(kept)), kept] - 0.2 * logs.mean(1)
    history = trainer.fit(images, labels, batch_size=2, class_weight={2: 4})
    assert history.loss[0] == pytest.approx(np.mean(losses * np.where(kept == 2, 4, 1)))
    assert history.accuracy[0] == pytest.approx(np.mean(logs.argmax(1) == kept))


def test_a_batch_in_which_every_label_is_ignored_takes_no_step():
    good, ignored = (X, Y), (X, np.full(20, -100))
    with_it, without = (trainer_of(optimizer=nn.AdamW(0.1), ignore_label=-100) for _ in range(2))
    assert with_it.fit([good, ignored, good]) == without.fit([good, good]) and with_it.step == 2
    assert np.array_equal(with_it.net.W.get_value(), without.net.W.get_value())
    with pytest.raises(ValueError, match="every item of the epoch is masked or ignored"):
        with_it.fit(*ignored)


def test_a_stateful_net_reads_on_through_an_ignored_batch():
    net = nn.GRU(4, 3, stateful=True, seed=0, dtype="float64")
    x, y = X.reshape(2, 10, 4), np.where(np.arange(10) < 5, -1, Y.reshape(2, 10))
    trainer = trainer_of(net, optimizer=nn.SGD(0), ignore_label=-1)
    history = trainer.fit([(x[:, :5], y[:, :5]), (x[:, 5:], y[:, 5:])])
    assert history.loss[0] == pytest.approx(trainer.evaluate(x, y).loss)


def test_classes_that_were_set_keep_their_order_and_serve_a_stream():
    trainer = trainer_of()
    with pytest.raises(ValueError, match=r"list them all in net\.classes"):
        trainer.fit([(X[:1], ["dog"])])
    trainer.net.classes = NAMES[::-1]
    history = trainer.fit([(X[:1], NAMES[Y[:1]]), (X[1:], NAMES[Y[1:]])], validation=(X, NAMES[Y]))
    assert history == trainer_of().fit([(X[:1], 2 - Y[:1]), (X[1:], 2 - Y[1:])], validation=(X, 2 - Y))


def test_groups_have_their_own_rate_and_decay_and_follow_the_optimisers_rate():
    net = nn.Sequential([nn.Dense(4, 3), nn.Dense(3, 3)], seed=0)
    groups = [nn.Group(net[0], rate=0.01, weight_decay=0.5), nn.Group(net[0].W, weight_decay=0)]
    trainer = trainer_of(net, optimizer=nn.SGD(0.1, weight_decay=2, groups=groups))
    net[0].b.set_value(np.ones(3, "float32"))
    trainer.optimizer.rate = 0.2
    before = trainer.inspect(X, Y)
    trainer.fit(X, Y)
    after = trainer.inspect(X, Y)
    for layer, key, rate, decay in [
        ("dense_1", "W", 0.02, 0),
        ("dense_1", "b", 0.02, 0.5),
        ("dense_2", "W", 0.2, 2),
    ]:
        expected = -rate * (before[layer].gradients[key] + decay * before[layer].weights[key])
        np.testing.assert_allclose(after[layer].updates[key], expected, atol=1e-6)
    with pytest.raises(ValueError, match="not of this net"):
        trainer_of(net.copy(), optimizer=trainer.optimizer)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"X": {"a": X, "b": X[1:]}}, r"X\['a'\] has 20 rows, but X\['b'\] has 19"),
        ({}, {"X": (X, X)}, "dense.* takes one input, not a tuple of 2"),
        ({}, {"y": (Y, Y)}, "y has several parts"),
        ({}, {"y": [*NAMES[Y[1:]], None]}, r"classes are 'cat', 'dog', 'eel', but y\[19\] is None"),
        ({}, {"y": [*NAMES[Y[1:]], np.nan]}, r"but y\[19\] is nan"),
        ({}, {"y": NAMES[Y], "validation": (X[:1], ["fox"])}, r"but y\[0\] is 'fox'"),
        ({}, {"validation": (X, NAMES[Y])}, "the net has no classes"),
        ({}, {"sample_weight": -WEIGHTS}, "cannot be negative"),
        ({}, {"sample_weight": WEIGHTS[:3]}, r"sample_weight has shape \(3,\)"),
        ({}, {"class_weight": {3: 1}}, "classes are 0 to 2"),
        ({}, {"class_weight": [1, 2, 3]}, "a dict from labels"),
        ({}, {"accumulate": 0}, "accumulate must be"),
        ({}, {"monitor": "validation_loss"}, "no figure 'validation_loss' to monitor"),
        ({"metrics": tagger.worst}, {"monitor": "worst"}, "higher_is_better"),
        ({"loss": {"tags": "mse"}}, {}, "loss is a dict of 'tags', but the net gives one array"),
        ({"loss": "mse"}, {"y": X[:, :3], "class_weight": {0: 2}}, "use sample_weight"),
    ],
)
def test_a_slip_is_named_and_changes_nothing(options, arguments, message):
    trainer = trainer_of(**options)
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit(**{"X": X, "y": Y} | arguments)
    assert trainer.step == 0 and trainer.net.classes is None


@pytest.mark.parametrize("ignored", [np.nan, np.float32("nan"), pd.NA])
@pytest.mark.parametrize("dtype", ["string", "category", object])
def test_nan_ignores_a_missing_label_however_it_is_spelled(ignored, dtype):
    labels = pd.Series([None, *NAMES[Y[1:]]], dtype=dtype)
    found = trainer_of(ignore_label=ignored).fit(X, labels).loss
    assert found == pytest.approx(trainer_of().fit(X[1:], Y[1:]).loss)
    with pytest.raises(ValueError, match=r"classes are 'cat', 'dog', 'eel', but y\[0\] is"):
        trainer_of(ignore_label="?").fit(X, labels)


def test_numbers_are_refused_where_they_could_be_the_names_of_other_classes():
    trainer, names = trainer_of(), (Y + 1).astype(str)
    trainer.fit(X, names, class_weight={"1": 2})
    with pytest.raises(ValueError, match="y holds numbers, which could be the names or the positions"):
        trainer.evaluate(X[Y < 2], Y[Y < 2] + 1)
    with pytest.raises(ValueError, match="class_weight has numbers for labels"):
        trainer.fit(X, names, class_weight={1: 2})
    trainer.net.classes = [0, 1, 2]
    assert trainer.evaluate(X, Y) == trainer.evaluate(X, Y.astype(str))


def test_a_run_that_asks_for_the_best_weights_on_resuming_ends_with_its_best_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "_draw", lambda *_: None)
    opposite = X, (Y + 1) % 3  # so that every epoch is worse than the one before
    trainer_of(run_dir=tmp_path).fit(X, Y, 2, validation=opposite, resume=True)
    trainer = trainer_of(run_dir=tmp_path)
    history = trainer.fit(X, Y, 5, validation=opposite, resume=True, keep_best=True)
    assert history.best_epoch == 3
    assert trainer.evaluate(*opposite).loss == pytest.approx(history.validation_loss[2])
