"""Splitting a loop's long chain of operations into parts, which must change no bit."""

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen.backends.llvm import emitter
from tests.helpers import tune


@pytest.fixture
def parts(monkeypatch):
    """How many loops take the place of each one that is split."""
    counts, split_chain = [], emitter.split_chain

    def counted(*arguments):
        if strips := split_chain(*arguments):
            counts.append(len(strips.body))
        return strips

    monkeypatch.setattr(emitter, "split_chain", counted)
    with sg.config.change_flags(cache_bytes=0):
        yield counts


def chain(library, x, y):
    return library.tanh(library.log(x / (x * x + y * y + 1) / 3 + 1) * 5)


def test_a_long_chain_is_split_and_a_short_one_is_not(parts):
    x, ones = T.fvector(), np.ones(1 << 17, "float32")
    sg.function([x], x * x + 2 * x)(ones)
    assert not parts
    sg.function([x], chain(T, x, x))(ones)
    assert parts and min(parts) >= 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_parts_give_the_bits_of_the_whole(dtype, instruction_set, parts, monkeypatch, rng):
    """With an update in place, a gather, a scatter, a sum, and a length that ends inside a strip."""
    start, rows = rng.standard_normal(1003).astype(dtype), rng.integers(1003, size=1003)
    start[:4] = np.nan, np.inf, 0, 1e-42

    def results(least):
        tune(monkeypatch, min_fission_elements=least)
        x, y, at = sg.shared(start), T.vector(dtype=dtype), T.lvector()
        value = chain(T, x, y[at])
        outputs = [T.inc_subtensor(y[at], value), T.switch(T.isnan(value), 0, value).max()]
        step = sg.function([y, at], outputs, updates={x: value})
        return *step(np.linspace(0, 1, 1003, dtype=dtype), rows), x.get_value()

    whole = results(1 << 30)
    assert not parts
    split = results(0)
    assert parts
    for ours, expected in zip(split, whole, strict=True):
        np.testing.assert_array_equal(ours, expected)
    with np.errstate(invalid="ignore"):
        expected = chain(np, start.astype("float64"), np.linspace(0, 1, 1003)[rows])
    np.testing.assert_allclose(split[-1], expected, atol=2e-6)
