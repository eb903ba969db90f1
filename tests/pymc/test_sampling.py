"""`compile` and `sample`, as a PyMC user meets them."""

import _thread
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray
from pytensor.graph import Apply, Op
from pytensor.raise_op import Assert

import symgraph.pymc
from symgraph.graph.traversal import toposort
from tests.pymc.oracle import reference

QUICK = dict(tune=200, chains=2, progressbar=False, random_seed=1)
GROUPS, SEEN = np.array([0, 0, 1, 2, 2, 2]), np.array([1.1, 0.7, -0.4, 2.0, 2.6, 1.9])


def grouped():
    """Each effect's posterior is normal, and that of `rate` is its prior."""
    with pm.Model(coords={"group": ["a", "b", "c"]}) as model:
        effect = pm.Normal("effect", 0, 1, dims="group")
        pm.Deterministic("twice", 2 * effect, dims="group")
        pm.Gamma("rate", 3, 2)
        seen = pm.Data("seen", SEEN)
        pm.Normal("y", effect[pm.Data("index", GROUPS)], 1, observed=seen, shape=seen.shape)
    return model


def exact_means(groups, seen):
    return np.bincount(groups, seen, 3) / (np.bincount(groups, minlength=3) + 1)


@pytest.fixture(scope="module")
def model():
    return grouped()


def test_a_trace_has_the_posterior_and_all_that_pymc_records(model):
    trace = symgraph.pymc.sample(1500, model=model, **QUICK)
    posterior = trace.posterior
    assert set(posterior.data_vars) == {"effect", "twice", "rate"}
    assert dict(posterior.twice.sizes) == {"chain": 2, "draw": 1500, "group": 3}
    assert list(posterior.group.values) == ["a", "b", "c"]
    np.testing.assert_array_equal(posterior.twice, 2 * posterior.effect)
    np.testing.assert_allclose(posterior.effect.mean(("chain", "draw")), exact_means(GROUPS, SEEN), atol=0.05)
    np.testing.assert_allclose(posterior.effect.var(("chain", "draw")), [1 / 3, 1 / 2, 1 / 4], rtol=0.15)
    assert float(posterior.rate.mean()) == pytest.approx(1.5, abs=0.1)
    assert {"diverging", "energy", "step_size", "logp"} <= set(trace.sample_stats.data_vars)
    assert set(trace.children) == {"posterior", "sample_stats", "observed_data", "constant_data"}
    np.testing.assert_array_equal(trace.observed_data.y, SEEN)


def test_a_seed_gives_the_same_draws_on_any_number_of_cores(model):
    a, b, c = (
        symgraph.pymc.sample(50, model=model, **QUICK | options).posterior.effect
        for options in ({"cores": 1}, {"cores": 2}, {"random_seed": 2})
    )
    np.testing.assert_array_equal(a, b)
    assert not np.array_equal(a, c)
    assert not np.array_equal(a[0], a[1])


def test_the_usual_options(model, capsys):
    extras = {"include_transformed": True, "log_likelihood": True}
    with model:
        trace = symgraph.pymc.sample(
            20,
            **QUICK | {"progressbar": True},
            target_accept=0.95,
            nuts={"max_treedepth": 2},
            discard_tuned_samples=False,
            idata_kwargs=extras,
        )
    assert "Draw" in capsys.readouterr().out
    assert trace.sample_stats["depth"].max() <= 2
    assert trace.warmup_posterior.sizes["draw"] == 200
    np.testing.assert_allclose(np.exp(trace.unconstrained_posterior.rate_log__), trace.posterior.rate)
    assert trace.log_likelihood.y.shape == (2, 20, 6)
    few = symgraph.pymc.sample(20, model=model, var_names=["effect", "rate"], backend="SYMGRAPH", **QUICK)
    assert set(few.posterior.data_vars) == {"effect", "rate"}


@pytest.mark.parametrize(
    "options, error",
    [
        ({"target_accept": 1.5}, ValueError),
        ({"target_accept": 0.9, "nuts": {"target_accept": 0.8}}, ValueError),
        ({"var_names": ["efect"]}, ValueError),
        ({"backend": "jax"}, ValueError),
        ({"nuts_sampler": "numpyro"}, ValueError),
        ({"nuts_sampler": "nutpie", "callback": print}, ValueError),
        ({"cores": 0}, ValueError),
        ({"drawz": 3}, TypeError),
    ],
)
def test_a_bad_option_is_refused(model, options, error):
    with pytest.raises(error):
        symgraph.pymc.sample(10, model=model, **QUICK, **options)


def test_initvals_choose_between_distant_modes():
    with pm.Model():
        pm.NormalMixture("x", [0.5, 0.5], [-60, 60], 1)
        means = [symgraph.pymc.sample(50, initvals={"x": x}, **QUICK).posterior.x.mean() for x in (-55, 55)]
    np.testing.assert_allclose(means, [-60, 60], atol=1)


def test_new_data_compile_nothing():
    model = grouped()
    compiled = symgraph.pymc.compile(model)
    f, function = compiled.logp_and_grad, compiled.function
    for groups in (GROUPS, GROUPS[::-1], np.arange(50) % 3):
        seen = np.cos(np.arange(len(groups))) + groups
        pm.set_data({"seen": seen, "index": groups}, model)
        np.testing.assert_allclose(f([*exact_means(groups, seen), 0])[1][:3], 0, atol=1e-12)
        trace = symgraph.pymc.sample(300, model=model, **QUICK)
        np.testing.assert_allclose(
            trace.posterior.effect.mean(("chain", "draw")), exact_means(groups, seen), atol=0.15
        )
    assert symgraph.pymc.compile(model).function is function
    assert function.stats.variants == 1
    pm.set_data({"index": groups + 1}, model)
    with pytest.raises(IndexError):
        symgraph.pymc.sample(10, model=model, **QUICK)


def test_a_model_that_changes_is_compiled_again_and_then_freed():
    with pm.Model() as model:
        pm.Normal("x", pm.Data("centres", np.zeros(2)))
        compiled = symgraph.pymc.compile()
        pm.set_data({"centres": np.ones(3)})
        np.testing.assert_array_equal(compiled.logp_and_grad(np.zeros(3))[1], np.ones(3))
        pm.Potential("pull", 2 * model["x"].sum())
        np.testing.assert_array_equal(symgraph.pymc.compile().logp_and_grad(np.zeros(3))[1], np.full(3, 3))
    function = weakref.ref(compiled.function)
    model = weakref.ref(model)
    del compiled
    gc.collect()
    assert (model(), function()) == (None, None)


def test_what_depends_only_on_data_is_outside_the_gradient():
    with pm.Model():
        pm.Poisson("y", pt.exp(pm.Normal("a")), observed=pm.Data("counts", np.array([0, 3, 9])))
        ops = {x.op.name for x in toposort(symgraph.pymc.compile().function.rewritten) if x.op}
    assert "Exp" in ops
    assert "Gammaln" not in ops


def test_counts_with_other_distinct_values_compile_nothing():
    with pm.Model() as model:
        counts = pm.Data("counts", np.arange(90) % 4)
        pm.NegativeBinomial("y", mu=2, alpha=pm.HalfNormal("shape"), observed=counts, shape=counts.shape)
    compiled, theirs, point = symgraph.pymc.compile(model), reference(model), {"shape_log__": np.array(0.3)}
    for counts in (np.arange(90) % 4, np.arange(33) % 11):
        pm.set_data({"counts": counts}, model)
        np.testing.assert_allclose(np.append(*compiled.logp_and_grad([0.3])), np.append(*theirs(point)))
    assert compiled.function.stats.variants == 1


def test_nan_and_minus_infinity_are_divergences():
    for wall in (lambda x: pt.sqrt(x) * 1e-9, lambda x: pt.switch(x > 0, 0, -np.inf)):
        with pm.Model():
            pm.Potential("wall", wall(pm.Normal("x", initval=2)))
            trace = nutpie.sample(symgraph.pymc.compile(), draws=200, chains=1, seed=1, progress_bar=False)
        assert trace.posterior.x.min() > 0
        assert trace.sample_stats.diverging.any()


def test_ctrl_c_keeps_the_draws_so_far(model, monkeypatch):
    interrupted = threading.Event()

    def update(self, chains):
        if min(chain.finished_draws for chain in chains) > 300 and not interrupted.is_set():
            interrupted.set()
            _thread.interrupt_main()

    monkeypatch.setattr(pm.progress_bar.NutpieProgressBarManager, "update", update)
    trace = symgraph.pymc.sample(2_000_000, model=model, cores=2, **QUICK)
    assert 100 <= trace.posterior.sizes["draw"] < 2_000_000
    assert np.isfinite(trace.posterior.effect[:, :100]).all()


class Square(Op):
    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] ** 2

    def pullback(self, inputs, outputs, gs):
        return [2 * inputs[0] * gs[0]]


def test_a_users_op_runs_in_python_with_one_warning():
    with pm.Model(), pytest.warns(symgraph.pymc.FallbackWarning, match="Square") as caught:
        x = pm.Flat("x")
        pm.Potential("bowl", -2 * pm.Deterministic("square", Square()(x - 3)))
        trace = symgraph.pymc.sample(400, **QUICK)
    assert [x.filename for x in caught if x.category is symgraph.pymc.FallbackWarning] == [__file__]
    assert [trace.posterior.x.mean(), trace.posterior.x.std()] == pytest.approx([3, 0.5], abs=0.1)


def test_a_deterministic_whose_length_depends_on_values():
    with pm.Model():
        x = pm.Normal("x", shape=3)
        pm.Deterministic("kept", x[pm.Data("mask", np.array([1, 0, 1])) > 0])
        pm.Deterministic("top", x[x > x.min()])
        posterior = symgraph.pymc.sample(20, **QUICK).posterior
    np.testing.assert_array_equal(np.sort(posterior.top), np.sort(posterior.x)[..., 1:])
    np.testing.assert_array_equal(posterior.kept, posterior.x[..., ::2])


def test_discrete_variables_go_to_pymcs_step_methods():
    with pm.Model():
        side = pm.Bernoulli("side", 0.5)
        pm.Normal("y", side + pm.Normal("shift", 0, 0.5), 0.5, observed=0.8)
        with pytest.raises(NotImplementedError, match="side"):
            symgraph.pymc.compile()
        trace = symgraph.pymc.sample(500, cores=1, compute_convergence_checks=False, **QUICK)
    assert float(trace.posterior.side.mean()) == pytest.approx(1 / (1 + np.exp(-0.6)), abs=0.08)


def test_a_compiled_model_follows_new_variables():
    with pm.Model():
        x, compiled = pm.Normal("x"), symgraph.pymc.compile()
        compiled.initial_point()
        pm.Potential("pull", 5 * x)
        np.testing.assert_array_equal(compiled.logp_and_grad([0.0])[1], [5])
        pm.Normal("y", -3)
    means = nutpie.sample(compiled, draws=300, chains=1, seed=1, progress_bar=False).posterior.mean()
    assert [means.x, means.y] == pytest.approx([5, -3], abs=0.4)


def test_an_impossible_start_names_the_variable():
    with pm.Model(), pytest.raises(pm.exceptions.SamplingError, match=r"'waits': \S*-inf"):
        pm.Exponential("waits", pm.HalfNormal("rate"), observed=[-1.0])
        symgraph.pymc.sample(10, **QUICK)


def test_a_deterministic_is_nan_in_the_draws_at_which_it_fails(caplog):
    with pm.Model():
        x = pm.Normal("x", shape=2, initval=[2, 2])
        pm.Deterministic("positive", x[x > 0])
        pm.Deterministic("checked", Assert("too low")(x[0], x[0] > -1))
        pm.Deterministic("twice", 2 * x)
        posterior = symgraph.pymc.sample(50, **QUICK).posterior
    x = posterior.x.values
    assert x.shape == (2, 50, 2) and (x[..., 0] < -1).any()
    np.testing.assert_array_equal(posterior.twice, 2 * x)
    np.testing.assert_array_equal(posterior.positive, np.where((x > 0).all(-1, keepdims=True), x, np.nan))
    np.testing.assert_array_equal(posterior.checked, np.where(x[..., 0] > -1, x[..., 0], np.nan))
    assert sorted(x.message.split()[0] for x in caplog.records if x.levelname == "WARNING") == [
        "checked",
        "positive",
    ]


def test_a_saved_density_follows_the_model_and_data_that_are_written_in_place():
    with pm.Model() as model:
        x = pm.Normal("x")
        f = symgraph.pymc.compile().logp_and_grad
        assert f([0.0])[1] == 0
        pulls = pm.Data("pulls", np.ones((3, 2)))
        pm.Potential("pull", x * pt.sqrt(pulls).sum())
    assert f([0.0])[1] == 6
    for array in (np.ones((3, 2)), np.ones((2, 3)).T, np.ones((3, 4))[:, ::2]):
        model["pulls"].set_value(array, borrow=True)
        assert f([0.0])[1] == 6
        array[2, 0] = 9
        assert f([0.0])[1] == 8


def test_a_trace_is_the_one_that_nutpie_and_pymc_would_make():
    with pm.Model(coords={"side": ["left", "right"]}) as model:
        model.add_coord("row", length=3)
        scale = pm.HalfNormal("scale", dims="side")
        x = pm.Normal("x", 0, scale, shape=(3, 2), dims=("row", "side"))
        pm.Deterministic("bare", x.T * pm.Data("factor", 2.0))
        pm.Deterministic("none", x[:0])
        pm.Normal("y", x + pm.Data("shift", np.ones((3, 2))), observed=np.eye(3, 2), dims=("row", "side"))
        ours, theirs = (  # nutpie's own Python runs for an unusual setting, though this is the default
            symgraph.pymc.sample(200, **QUICK, discard_tuned_samples=False, target_accept=0.5, nuts=nuts)
            for nuts in ({}, {"adaptation": "diag"})
        )
    assert ours.sample_stats.diverging.any()
    assert list(ours.children) == list(theirs.children)
    for name, group in theirs.children.items():
        xarray.testing.assert_equal(ours[name].dataset, group.dataset)
        assert ours[name].dataset.dtypes == group.dataset.dtypes
        assert ours[name].attrs.keys() == group.attrs.keys()
        same = [key for key in group.attrs if not key.startswith(("creat", "sampling_time"))]
        assert [ours[name].attrs[key] for key in same] == [group.attrs[key] for key in same]


def test_sampling_imports_no_arviz_and_nutpie_still_works_afterwards():
    script = """
import sys, pymc as pm, symgraph.pymc
with pm.Model():
    pm.Normal("x")
    symgraph.pymc.sample(10, tune=10, quiet=True)
    assert not {"arviz_base", "matplotlib", "numba", "pytensor.link.c.cvm"} & sys.modules.keys()
    import nutpie
    nutpie.sample(symgraph.pymc.compile(), draws=10, tune=10, progress_bar=False).posterior.x
"""
    subprocess.run([sys.executable, "-c", script], check=True)
