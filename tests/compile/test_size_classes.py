"""A function with large weights gets a variant for the size in hand, whatever sizes came before."""

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph import nn
from tests.helpers import assert_same

WEIGHTS = np.random.default_rng(0).standard_normal((512, 512), "float32")
ROWS = np.random.default_rng(1).standard_normal((1100, 512), "float32")


def product(weights=WEIGHTS, **options):
    x = T.fmatrix()
    return sg.function([sg.In(x, **options)], x @ sg.shared(weights))


def test_one_row_after_many_runs_the_code_that_it_gets_alone():
    alone, after = product(), product()
    for rows in (40, 300, 1):
        found = after(ROWS[:rows])
    np.testing.assert_array_equal(found, alone(ROWS[:1]))
    assert after.stats.variants == 3 and after.stats.scratch_bytes == alone.stats.scratch_bytes


def test_declared_axes_give_the_same_bits_in_any_order_with_few_variants():
    lengths = [1, 2, 32, 33, 256, 257, 1024, 1025, 1100]
    rising, falling = product(symbolic_axes=[0]), product(symbolic_axes=[0])
    results = {n: falling(ROWS[:n]) for n in reversed(lengths)}
    for n in lengths:
        np.testing.assert_array_equal(rising(ROWS[:n]), results[n])
        assert_same(results[n], (ROWS[:n].astype("float64") @ WEIGHTS).astype("float32"), slack=4)
    assert rising.stats.variants == falling.stats.variants == 5


@pytest.mark.parametrize(("columns", "axes"), [(512, {0: 64}), (16, [0])])
def test_a_usual_length_or_small_weights_keep_one_variant(columns, axes):
    f = product(WEIGHTS[:, :columns], symbolic_axes=axes)
    for rows in (300, 1, 20):
        f(ROWS[:rows])
    assert f.stats.variants == 1


def test_predict_plans_for_each_batch():
    net = nn.Dense(512, 512, dtype="float32")
    assert_same(net.predict(ROWS[:100])[:1], net.predict(ROWS[:1]), slack=4)
    ((_, run, _),) = net._predictors.values()
    assert run.stats.variants == 2
