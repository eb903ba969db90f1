import numpy as np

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
