import numpy as np
import pytest
import scipy.optimize as so
import scipy.sparse

import symgraph as sg
import symgraph.tensor as T
from symgraph.optimize import Objective


def rosenbrock(x):
    return T.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_derivatives_over_shared_variables_and_inputs(mode, rng):
    W, s, v = sg.shared(np.arange(4.0).reshape(2, 2)), sg.shared(4.0), T.dvector("v")
    objective = Objective(rosenbrock(T.concatenate([W.flatten(), [s], v])), [W, s, v], {v: [5, 6]})
    x, p = rng.random((2, 7))
    assert objective.x0.tolist() == list(range(7))
    assert objective(x)[0] == pytest.approx(so.rosen(x)) == objective.value(x)
    np.testing.assert_allclose(objective.gradient(x), so.rosen_der(x))
    np.testing.assert_allclose(objective.hessp(x, p), so.rosen_hess_prod(x, p))
    np.testing.assert_allclose(objective.hessian(x), so.rosen_hess(x))
    assert objective.pack(objective.unpack(x)).tolist() == x.tolist()
    assert s.get_value() == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "Newton-CG", "trust-exact", "Nelder-Mead", "SLSQP"])
def test_each_method_gets_the_derivatives_it_uses(method):
    x = sg.shared(np.array([-1.2, 1]))
    Objective(rosenbrock(x), x).minimize(method, tol=1e-10)
    np.testing.assert_allclose(x.get_value(), 1, atol=1e-4)


def test_float32_with_sparse_data_and_bounds(rng):
    data = scipy.sparse.random_array((40, 5), density=0.5, dtype="float32", rng=rng)
    targets = rng.normal(size=40).astype("float32")
    X, y, w = sg.sparse.csr_fmatrix(), sg.shared(0 * targets), sg.shared(np.ones(5, "float32"))
    objective = Objective(T.sum((X @ w - y) ** 2), w, {X: data, y: targets})
    bounds = so.Bounds(objective.pack(0), objective.pack(np.inf))
    objective.assign(so.minimize(objective, objective.x0, jac=True, bounds=bounds).x)
    np.testing.assert_allclose(w.get_value(), so.nnls(data.toarray(), targets)[0], atol=2e-3)


def test_draws_stay_the_same():
    x = sg.shared(0.0)
    objective = Objective((x - T.random.RandomStreams(0).normal()) ** 2, x)
    assert objective.minimize().fun < 1e-12


def test_mistakes_are_named():
    x, w = T.dvector("x"), sg.shared(np.ones(2))
    with pytest.raises(ValueError, match="x is an input, so values must say where it starts"):
        Objective(x.sum(), x)
    with pytest.raises(sg.MissingInputError, match="x is needed"):
        Objective(x @ w, w)
    with pytest.raises(ValueError, match="each once"):
        Objective(w.sum(), [w, w])
    for call in (Objective(w.sum(), w), Objective(w.sum(), w).assign):
        with pytest.raises(ValueError, match=r"\(3,\)"):
            call(np.ones(3))
