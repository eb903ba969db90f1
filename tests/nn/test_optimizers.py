"""The optimisers, schedules and losses, against their formulas in NumPy."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax

import symgraph as sg
import symgraph.tensor as T
from symgraph import nn

START = np.array([1.0, -2.0, 0.5])


def descent(optimizer):
    weight = sg.shared(START)
    return weight, sg.function([], updates=optimizer.updates(T.sum(weight**4) / 4, [weight]))


def graves(w, g, s, t):
    s["n"], s["m"] = 0.9 * s["n"] + 0.1 * g * g, 0.9 * s["m"] + 0.1 * g
    s["step"] = 0.5 * s["step"] - 0.01 * g / np.sqrt(s["n"] - s["m"] ** 2 + 1e-4)
    return w + s["step"]


def adam_w(w, g, s, t):
    s["m"], s["n"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["n"] + 0.001 * g * g
    return w - 0.01 * (0.1 * w + s["m"] / (1 - 0.9**t) / (np.sqrt(s["n"] / (1 - 0.999**t)) + 1e-8))


def nesterov(w, g, s, t):
    s["m"] = 0.9 * s["m"] + g + 0.1 * w
    return w - 0.01 * (g + 0.1 * w + 0.9 * s["m"])


def adagrad(w, g, s, t):
    s["n"] += g * g
    return w - 0.1 * g / (np.sqrt(s["n"]) + 1e-10)


def clipped(w, g, s, t):
    g = np.clip(g, -2, 2)
    return w - 0.1 * g * min(1, 1.5 / np.linalg.norm(g))


RULES = {
    graves: lambda: nn.RMSProp(0.01, decay=0.9, momentum=0.5, eps=1e-4),
    adam_w: lambda: nn.AdamW(0.01, weight_decay=0.1),
    nesterov: lambda: nn.SGD(0.01, 0.9, nesterov=True, weight_decay=0.1),
    adagrad: lambda: nn.Adagrad(0.1),
    clipped: lambda: nn.SGD(0.1, clip_value=2, clip_norm=1.5),
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_twenty_steps_follow_the_formula_and_reset_repeats_them(rule):
    optimizer = RULES[rule]()
    weight, step = descent(optimizer)
    for _ in range(2):
        expected, slots = START, {"n": 0, "m": 0, "step": 0}
        for t in range(1, 21):
            step()
            expected = rule(expected, expected**3, slots, t)
        np.testing.assert_allclose(weight.get_value(), expected, rtol=1e-10)
        weight.set_value(START)
        optimizer.reset()


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (nn.inverse_time_decay(0.5), [1, 1 / 1.5, 1 / 2, 1 / 2.5, 1 / 3]),
        (nn.exponential_decay(0.1, every=2), [1, 1, 0.1, 0.1, 0.01]),
        (nn.warmup(2, nn.cosine_decay(2, floor=0.2)), [0.5, 1, 1, 0.6, 0.2, 0.2]),
    ],
)
def test_a_schedule_and_a_new_rate_recompile_nothing(schedule, factors):
    optimizer, weight = nn.SGD(2, schedule=schedule), sg.shared(np.float32(0))
    step = sg.function([], updates=optimizer.updates(-weight, [weight]))
    for number, factor in enumerate(factors):
        optimizer.rate = 2 + number
        weight.set_value(0)
        step()
        assert weight.get_value() == pytest.approx((2 + number) * factor, rel=1e-5)
    assert step.stats.variants == 1


def test_a_weight_that_is_listed_twice_counts_once():
    weight = sg.shared(np.zeros(2))
    sg.function([], updates=nn.SGD(1, clip_norm=1).updates(weight @ np.array([3.0, 4.0]), [weight, weight]))()
    assert weight.get_value() == pytest.approx([-0.6, -0.8])


def test_masked_losses_ignore_what_padding_holds(rng):
    z, mask = rng.normal(size=(2, 3, 4)) * 300, np.array([[1, 0.5, 0], [2, 0, 0]])
    labels, bits = rng.integers(4, size=(2, 3)), rng.integers(2, size=(2, 3, 4))
    logits, absent = T.as_tensor_variable(sg.shared(z)), mask == 0
    spoiled = np.where(absent[..., None], np.nan, bits)
    picked = -np.take_along_axis(log_softmax(z, -1), labels[..., None], -1)[..., 0]
    binary = np.logaddexp(0, np.where(bits, -z, z)).mean(-1)
    cases = [
        (nn.cross_entropy(T.nnet.softmax(logits), np.where(absent, -100, labels), mask), picked),
        (nn.cross_entropy(logits, np.eye(4)[labels], mask, from_logits=True), picked),
        (nn.binary_cross_entropy(T.nnet.sigmoid(logits), spoiled, mask), binary),
        (nn.binary_cross_entropy(logits, spoiled, mask, from_logits=True), binary),
        (nn.mean_squared_error(T.nnet.sigmoid(logits), spoiled, mask), ((expit(z) - bits) ** 2).mean(-1)),
    ]
    results = sg.function([], [x for loss, _ in cases for x in (loss, T.grad(loss, logits))])()
    for (_, items), loss, gradient in zip(cases, results[::2], results[1::2], strict=True):
        assert loss == pytest.approx(np.average(items, weights=mask))
        assert np.isfinite(gradient).all() and not gradient[absent].any()


def test_a_target_is_never_broadcast():
    output = T.constant(np.array([[1.0], [2.0]]))
    assert nn.mean_squared_error(output, [1.0, 2.0]).eval() == 0
    with pytest.raises(ValueError):
        nn.mean_squared_error(output, [[1.0, 2.0]]).eval()
