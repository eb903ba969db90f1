"""A layer that is replaced or changed after the net was built, as fine-tuning does to the last one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph as sg
from symgraph import nn

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


class Net(nn.Layer):
    def __init__(self):
        super().__init__(seed=0)
        self.body, self.head, self.scale = [nn.Dense(4, 5)], nn.Dense(5, 3), 1.0
        self.body[0].outputs, self.last = 5, None  # a constructor's changes are no edits...

    def forward(self, x, context):
        self.last = self.body[0](x)  # ...and nor are these
        return self.scale * self.head(self.last)

    def by_numpy(self):
        (W, b), (V, c) = ([x.get_value() for x in layer.parameters] for layer in (self.body[0], self.head))
        return self.scale * ((X @ W + b) @ V + c)


EDITS = {
    "head": lambda net: setattr(net, "head", nn.Dense(5, 2, seed=1)),
    "number": lambda net: setattr(net, "scale", 3.0),
    "item": lambda net: net.body.__setitem__(0, nn.Dense(4, 5, seed=1)),
}


@pytest.fixture(autouse=True)
def numpy_mode():
    with sg.config.change_flags(mode="numpy"):
        yield


@pytest.mark.parametrize("edit", EDITS)
def test_predicting_training_and_files_follow_an_edit(edit, tmp_path):
    net = Net()
    trainer = nn.Trainer(net, "mse", nn.SGD(0.01), progress=False)
    trainer.fit(X, net.predict(X) + 1, validation=0.25)
    EDITS[edit](net)
    before = net.by_numpy()
    assert_allclose(net.predict(X), before, atol=1e-5)
    assert trainer.evaluate(X, before + 2).loss == pytest.approx(4)
    assert trainer.fit(X, before + 2).loss[-1] == pytest.approx(4)
    assert np.mean((net.by_numpy() - before - 2) ** 2) < 3.99
    net.save(tmp_path / "net")
    nn.load(tmp_path / "net").save(tmp_path / "again")
    assert_allclose(nn.load(tmp_path / "again").predict(X), net.by_numpy(), atol=1e-5)


def test_a_callback_may_edit_the_net():
    net = Net()
    trainer = nn.Trainer(net, "mse", nn.SGD(0), progress=False)
    history = trainer.fit(X, np.zeros((8, 3)), 2, callbacks=lambda _: setattr(net, "scale", 2.0))
    assert history.loss[1] == pytest.approx(4 * history.loss[0])


def test_other_changes_compile_nothing_anew():
    net = Net()
    net.predict(X)
    (compiled,) = net._predictors.values()
    net.note, net.note, net.classes, net.frozen = "a", "b", list("xyz"), True
    net.predict(X)
    assert list(net._predictors.values()) == [compiled] and not any(net._makeup().values())
