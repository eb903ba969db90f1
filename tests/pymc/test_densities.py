"""Every distribution's and transform's log density and gradient, against PyMC's own."""

import inspect
import warnings

import numpy as np
import pymc as pm
import pytest
from pymc.initial_point import make_initial_point_fn

import symgraph.pymc
from tests.pymc.distributions import CASES, MODELS
from tests.pymc.oracle import flat, reference

EXTREME_AND_INVALID = [1e-6, 1e6, 1 - 1e-6, 40.0, -40.0, 0.0, 1.0, -1.0]
# At the extremes, these formulas subtract nearly equal numbers, so PyMC's result has few right digits.
CANCELS = {"SkewStudentT": 1e-4, "Truncated": 1e-4}
# These take the log of a probability that underflows. PyMC gives -inf, and our stable form the true value.
UNDERFLOWS, UNDERFLOW = {"OrderedProbit"}, np.log(5e-324)
IN_PYTHON = {"Interpolated": "SplineWrapper"}
# These have no density of their own, or none that NUTS can use.
ELSEWHERE = {
    *("Continuous", "Discrete", "Distribution", "SymbolicRandomVariable", "Transform", "MeasurableTransform"),
    *("Lognormal", "MarginalSparse", "WishartBartlett"),  # old names
    "Simulator",  # its density is random, and is in test_linker.py
    "PolyaGamma",  # its density is a call to the package `polyagamma`, with no gradient
}


def compiled(model, name):
    if name not in IN_PYTHON:
        return symgraph.pymc.compile(model)
    with pytest.warns(symgraph.pymc.FallbackWarning, match=IN_PYTHON[name]):
        return symgraph.pymc.compile(model)


def check(ours, theirs, model, point, tolerance=1e-10, may_underflow=False):
    """Returns PyMC's density. Where its gradient is not finite, ours may be anything."""
    (value, gradient), (expected, slopes) = ours(flat(model, point)), theirs(point)
    if np.isnan(expected):
        assert not value > -np.inf, point
    elif np.isinf(expected):
        assert value == expected or (may_underflow and value < UNDERFLOW), point
    else:
        np.testing.assert_allclose(value, expected, tolerance, tolerance, err_msg=str(point))
        known = np.isfinite(slopes)
        scale = np.abs(slopes[known]).max(initial=1)
        np.testing.assert_allclose(gradient[known], slopes[known], 0, tolerance * scale, err_msg=str(point))
    return expected


@pytest.mark.parametrize("name", CASES)
def test_a_distribution(name):
    x, ordinary, arguments = CASES[name]
    x, distribution = np.array(x), getattr(pm, name.split()[0])
    is_observed = x.dtype.kind == "i" or name.startswith(("Hurdle", "Censored"))
    with pm.Model() as model:
        parameters = {key: pm.Flat(key, shape=np.shape(value)) for key, value in ordinary.items()}
        pm.Normal("other")
        options = {"observed": pm.Data("seen", x)} if is_observed else {"default_transform": None}
        distribution("x", **arguments(**parameters), shape=x.shape, **options)
    point = {key: np.array(value) for key, value in (ordinary | {"other": 0.5}).items()}
    point |= {} if is_observed else {"x": x}
    program = compiled(model, name)
    ours, theirs = program.logp_and_grad, reference(model)
    assert np.isfinite(check(ours, theirs, model, point))
    assert np.isfinite(theirs(point)[1]).all()
    assert (program.function.stats.host_calls > 0) == (name in IN_PYTHON)
    for key in [key for key in point if key != "other"]:
        for number in EXTREME_AND_INVALID:
            changed = point[key].copy()
            changed.flat[-1] = number
            check(ours, theirs, model, point | {key: changed}, CANCELS.get(name, 1e-7), name in UNDERFLOWS)
    for number in [-1, 0, 1000] if is_observed else []:
        pm.set_data({"seen": np.append(x[:-1], number).astype(x.dtype)}, model)
        check(ours, theirs, model, point)


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name, rng):
    with pm.Model() as model, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        MODELS[name]()
    program = compiled(model, name)
    ours, theirs, start = program.logp_and_grad, reference(model), model.initial_point()
    points = [
        {key: value + rng.uniform(-spread, spread, value.shape) for key, value in start.items()}
        for spread in (0.1, 1, 1, 4)
    ]
    theirs_at_3 = make_initial_point_fn(model=model, jitter_rvs=set(model.free_RVs))(3)
    np.testing.assert_array_equal(program.initial_point(3), flat(model, theirs_at_3))
    densities = [check(ours, theirs, model, point, 1e-7) for point in points]
    assert np.isfinite(densities[0])
    assert np.isfinite(theirs(points[0])[1]).all()
    assert program.function.stats.host_calls == 0


def test_nothing_is_left_out():
    modules = pm.distributions.transforms, pm.logprob.transforms
    classes = {name: x for module in modules for name, x in inspect.getmembers(module, inspect.isclass)}
    wanted = {name for name, x in classes.items() if issubclass(x, pm.logprob.transforms.Transform)}
    wanted |= {*pm.distributions.__all__, *dict(inspect.getmembers(pm.gp, inspect.isclass))}
    assert wanted - ELSEWHERE - {word for name in (*CASES, *MODELS) for word in name.split()} == set()
