import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T


def test_a_usual_length_changes_the_plan_and_limits_nothing(rng):
    x, W, plans = T.matrix(shape=(None, 300)), rng.normal(size=(300, 200)), []
    for axes in ([0], {0: 64}):
        f = sg.function([sg.In(x, symbolic_axes=axes)], T.tanh(x @ W))
        for rows in (64, 3, 1000):
            data = rng.normal(size=(rows, 300))
            np.testing.assert_allclose(f(data), np.tanh(data @ W), atol=1e-12)
        assert f.stats.variants == 1
        plans.append(f.explain("loops"))
    assert plans[0] != plans[1]


def test_the_few_coordinates_of_many_points_stay_literal_in_the_first_variants(rng):
    x, counts = T.dmatrix(), []
    f = sg.function([x], T.sum(x * x, axis=1))
    for dimensions in [2, 3, 2, 4, 5, 6, 7, 40]:
        points = rng.normal(size=(300, dimensions))
        np.testing.assert_allclose(f(points), np.sum(points**2, axis=1))
        counts.append(f.stats.variants)
    assert counts == [1, 2, 2, 3, 4, 5, 5, 5]


def test_a_batch_that_changes_is_planned_for_the_lengths_seen(rng):
    x, W = T.matrix(shape=(None, 300)), rng.normal(size=(300, 200))
    seen, told = (sg.function([y], T.tanh(x @ W)) for y in (x, sg.In(x, symbolic_axes={0: 256})))
    for rows in (64, 3, 5000):
        data = rng.normal(size=(rows, 300))
        np.testing.assert_array_equal(seen(data), told(data))
    assert seen.stats.variants == 2
    assert seen.explain("loops") == told.explain("loops")


def test_short_lengths_seen_do_not_make_a_pairwise_value_stored(rng):
    x, W = T.matrix(shape=(None, 50)), rng.normal(size=(50, 2000)) / 50
    f = sg.function([x], T.grad(T.sum(T.sqr(T.tanh(x @ W).sum(axis=0))), x))
    for rows in (3, 4, 8000):
        f(rng.normal(size=(rows, 50)))
    assert f.stats.scratch_bytes < 8000 * 2000 * 2


def test_a_length_in_the_type_holds_even_if_its_axis_is_declared_symbolic():
    x = T.vector(dtype="float64", shape=(3,))
    mean = sg.function([sg.In(x, symbolic_axes=[0])], x.mean())
    assert mean(np.ones(3)) == 1
    with pytest.raises(ValueError, match=r"has shape \(5,\)"):
        mean(np.ones(5))
