"""`mode="SYMGRAPH"`, against PyTensor's own Python code and against SciPy's distributions."""

import pickle

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.ifelse import ifelse
from pytensor.scan.utils import until
from scipy import sparse, stats

import symgraph as sg
import symgraph.pymc
from symgraph.pymc import random

AS_WRITTEN = Mode(symgraph.pymc.MODE.linker, None)
A, V, K = pt.dmatrix("a"), pt.dvector("v"), pt.lscalar("k")
VALUES = np.array([[-2.0, 0.5, 1.0], [-0.3, 3.0, -0.8], [-1.5, 0.2, 4.0]]), np.array([-0.7, -2.0, -0.1]), 2
SYMMETRIC, INDEX = A @ A.T + pt.eye(3), pt.as_tensor([2, 0, 2])


def scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


def with_gradient(y):
    return [y, *pt.grad(pt.sin(y).sum(), [A, V], disconnected_inputs="ignore")]


GRAPHS = {
    "scalars": lambda: [
        pt.clip(V, -0.5, -1),
        V // 0.3,
        V % 0.3,
        pt.round(A),
        pt.round(A, "half_away_from_zero"),
        K / 3,
        K**K,
        pt.second(A, K),
        pt.cast(A * 9, "int8") < K * 200,
        pt.polygamma(K, A[1:, 1]),
        pt.log1mexp(V),
        pt.special.xlogy(pt.floor(-V), -V),
        pt.logaddexp(A, V),
        pt.isinf(1 / (A - 1)),
        abs(V + 1j),
        ~(A > 0) ^ (V < -1),
    ],
    "a scalar loop": lambda: [pt.grad(pt.gammainc(-V, 1.3).sum(), V)],
    "reductions": lambda: [
        V.max(),
        A.min(0),
        A.max(0),
        V[:0].max(initial=-np.inf),
        A.prod(1),
        (A > 0).all(0),
        (A > 0).sum(),
        A.argmax(),
        pt.math.ProdWithoutZeros(axis=0)(pt.triu(A, 1)),
        pt.logsumexp(A, 1),
        pt.special.softmax(A, axis=0),
        pt.special.log_softmax(A, axis=None),
        A.cumsum(1),
        V.cumprod(),
    ],
    "shapes": lambda: [
        A.reshape((-1, 1)),
        pt.join_dims(A),
        pt.split_dims(A.ravel(), (3, A.shape[1])),
        pt.alloc(V, K, 3),
        pt.eye(K, 4, 1),
        pt.arange(K, 9, 2),
        pt.concatenate([A.shape, V.shape]),
        *pt.split(A, [1, K], n_splits=2, axis=1),
        pt.diag(V),
        A.diagonal(1),
        pt.fill_diagonal(A, 9),
        pt.repeat(V, INDEX),
        pt.pad(A, 2, "maximum"),
        pt.linalg.block_diag(A, A[:1]),
        pm.math.batched_diag(A),
    ],
    "indexing": lambda: [
        A[K, ::-1],
        A[INDEX, 1:],
        A[A > 0],
        A[INDEX, INDEX],
        A[K:].set(V),
        V[INDEX].inc(V),
        A[A > 0].set(1),
        pt.inc_subtensor(V[INDEX], V, ignore_duplicates=True),
        *pt.nonzero(A > 0),
        A.sort(0),
        A.argsort(),
        pt.searchsorted(V.sort(), A),
        *pt.unique(pt.floor(A), return_counts=True),
        *pt.unravel_index(INDEX + K, A.shape),
        pt.choose(INDEX, A),
    ],
    "solvers": lambda: [
        *(
            pt.linalg.solve(SYMMETRIC + pt.tril(A, -1), V, assume_a=kind)
            for kind in ("gen", "sym", "pos", "tridiagonal")
        ),
        pt.linalg.solve_triangular(A, A, lower=True),
        pt.linalg.solve_triangular(A * pt.arange(3), V),
        pt.linalg.cho_solve((A, False), V),
        pt.linalg.cholesky(SYMMETRIC, lower=False),
        pt.linalg.cholesky(A),
        pt.linalg.inv(A),
        pt.linalg.det(A),
        pt.linalg.solve(pt.stack([A, SYMMETRIC]), V, b_ndim=1),
    ],
    "decompositions": lambda: [
        pt.linalg.eigvalsh(A),
        *pt.linalg.qr(A[:, :2]),
        pt.linalg.pinv(A[:2]),
        pt.linalg.expm(A),
    ],
    "products": lambda: [
        pt.einsum("ij,j->i", A, V),
        pt.linalg.kron(A, A[:1]),
        pt.signal.convolve1d(A, V[:2]),
        pt.signal.convolve1d(V[:2], V, "valid"),
        pt.signal.convolve2d(A, A[:2], "valid"),
        pt.vectorize(pt.searchsorted, "(n),(m)->(m)")(A.sort()[:, None], A[:2]),
        pytensor.sparse.dot(pytensor.sparse.as_sparse(sparse.csc_matrix(np.tri(3))), A),
    ],
    "a scan with taps": lambda: with_gradient(
        scan(
            lambda x, a, b: pt.tanh(a * x.sum() + b),
            [A],
            [{"initial": V, "taps": [-3, -1]}],
            go_backwards=True,
        )
    ),
    "a scan that ends early": lambda: with_gradient(
        scan(lambda x: (A @ x, until(abs(x).sum() > 9)), None, [V], n_steps=20)
    ),
    "a truncated gradient": lambda: with_gradient(
        scan(lambda x: pt.tanh(A @ x), None, [V], n_steps=5, truncate_gradient=2)
    ),
    "a branch": lambda: [ifelse(K > 5, A[K + 7], V), *with_gradient(ifelse(K > 0, A[K], V))],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_has_pytensors_values(name):
    outputs = GRAPHS[name]()
    with sg.config.change_flags(mode="numpy" if name in ("decompositions", "solvers") else "llvm"):
        ours, theirs = (
            pytensor.function([A, V, K], outputs, mode, on_unused_input="ignore")(*VALUES)
            for mode in (AS_WRITTEN, Mode("vm", None))
        )
    for position, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
        np.testing.assert_allclose(found, expected, 1e-9, 1e-12, err_msg=f"output {position}", strict=True)


@pytest.mark.parametrize("mode", ["llvm", "numpy"])
def test_eigenvectors_and_singular_vectors_have_pytensors_signs(mode, rng):
    outputs = [*pt.linalg.eigh(A), *pt.linalg.eigh(A, lower=False, driver="evd"), *pt.linalg.svd(A[:, :3])]
    outputs += [*pt.linalg.svd(A[:2], full_matrices=False), *pt.linalg.svd(pt.stack([A, -A, A.T, A + 1]))]
    with sg.config.change_flags(mode=mode):
        ours, theirs = (pytensor.function([A], outputs, each) for each in (AS_WRITTEN, Mode("vm", None)))
    for a in rng.normal(size=(10, 5, 5)):
        for found, expected in zip(ours(a), theirs(a), strict=True):
            np.testing.assert_allclose(found, expected, 1e-9, 1e-12, strict=True)


def test_a_bad_split_says_what_is_wrong():
    lengths = pt.lvector()
    f = pytensor.function([V, lengths], pt.split(V, lengths, n_splits=2), AS_WRITTEN)
    assert [part.tolist() for part in f([1, 2, 3], [1, 2])] == [[1], [2, 3]]
    for given, problem in [([1, 1, 1], "n_splits"), ([1, 1], "do not sum"), ([4, -1], "negative|length")]:
        with pytest.raises(ValueError, match=problem):
            f([1, 2, 3], given)
        with pytest.raises(ValueError, match=problem):
            pytensor.function([V], pt.split(V, given, n_splits=2), AS_WRITTEN)([1, 2, 3])


def test_a_loop_of_no_steps_over_a_python_op_keeps_the_shape_of_its_items():
    doubled = pytensor.wrap_py([pt.dvector], [pt.dvector])(lambda row: np.tile(row, 2))
    inverse = pytensor.wrap_py([pt.dvector], [pt.dmatrix])(lambda row: np.linalg.inv(np.diag(row)))
    with pytest.warns(symgraph.pymc.FallbackWarning):
        f = pytensor.function([A], scan(lambda row: [doubled(row), inverse(row)], [A]), AS_WRITTEN)
    assert [y.shape for y in f(np.zeros((0, 3)))] == [(0, 6), (0, 0, 0)]  # the inverse fails on zeros
    assert [y.tolist() for y in f([[2.0]])] == [[[2, 2]], [[[0.5]]]]


def test_shared_variables_updates_and_pickling():
    total = pytensor.shared(np.zeros(3))
    f = pytensor.function([V], total.sum(), updates={total: total + V}, mode="SYMGRAPH")
    assert [f([1, 2, 3]), f([1, 2, 3]), pickle.loads(pickle.dumps(f))([0, 0, 0])] == [0, 6, 12]
    total.set_value(np.ones(2))
    assert f([0, 1]) == 2
    with pytest.raises(ValueError, match="Runtime broadcasting"):
        f([1])
    assert total.get_value().tolist() == [1, 2]


def test_a_check_raises_its_own_exception():
    f = pytensor.function([V], pm.logp(pm.Normal.dist(0, V), 1), mode="SYMGRAPH")
    with pytest.raises(pm.logprob.utils.ParameterValueError, match="sigma > 0"):
        f([1, -1])


def test_a_subclass_that_computes_something_else_is_not_taken_for_its_base():
    class Backwards(pt.extra_ops.CumOp):
        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0][::-1].cumsum()

    with pytest.warns(symgraph.pymc.FallbackWarning, match="Backwards"):
        assert Backwards(0)(V).eval({V: [1, 2]}, mode="SYMGRAPH").tolist() == [2, 3]


def test_a_python_op_broadcasts_its_operands():
    with pytest.warns(symgraph.pymc.FallbackWarning, match="BetaIncInv"):
        found = pt.betaincinv(2.0, 3.0, V).eval({V: [0.2, 0.7]}, mode="SYMGRAPH")
    np.testing.assert_allclose(found, stats.beta.ppf([0.2, 0.7], 2, 3))


def test_a_sparse_input_runs_the_function_in_python():
    matrix = pytensor.sparse.csr_dmatrix()
    with pytest.warns(symgraph.pymc.FallbackWarning, match="whole function"):
        f = pytensor.function([matrix, V], pytensor.sparse.dot(matrix, V) + 1, mode="SYMGRAPH")
    assert f(sparse.csr_matrix(np.tri(2)), [1, 2]).tolist() == [2, 4]


def test_a_models_own_gradient_rule_is_kept():
    x = pt.dscalar()
    op = OpFromGraph([x], [x**2], pullback=lambda inputs, outputs, gs: [7 * gs[0]])
    with pm.Model():
        pm.Potential("p", op(pm.Flat("x")))
        assert symgraph.pymc.compile().logp_and_grad([3.0]) == [9, [7]]


DRAWS = [
    (pt.random.uniform, (1, 3), stats.uniform(1, 2)),
    (pt.random.normal, (1, 3), stats.norm(1, 3)),
    (pt.random.halfnormal, (1, 3), stats.halfnorm(1, 3)),
    (pt.random.lognormal, (1, 0.5), stats.lognorm(0.5, scale=np.e)),
    (pt.random.exponential, (3,), stats.expon(scale=3)),
    (pt.random.laplace, (1, 3), stats.laplace(1, 3)),
    (pt.random.logistic, (1, 3), stats.logistic(1, 3)),
    (pt.random.gumbel, (1, 3), stats.gumbel_r(1, 3)),
    (pt.random.cauchy, (1, 3), stats.cauchy(1, 3)),
    (pt.random.halfcauchy, (1, 3), stats.halfcauchy(1, 3)),
    (pt.random.pareto, (2, 3), stats.pareto(2, scale=3)),
    (pt.random.weibull, (2,), stats.weibull_min(2)),
    (pt.random.basic._gamma, (2, 3), stats.gamma(2, scale=3)),
    (pt.random.invgamma, (2, 3), stats.invgamma(2, scale=3)),
    (pt.random.beta, (2, 3), stats.beta(2, 3)),
    (pt.random.t, (4, 1, 3), stats.t(4, 1, 3)),
    (pt.random.dirichlet, ([2, 1, 2],), stats.beta(2, 3)),
    (pt.random.multivariate_normal, ([1, 0], [[4, 1], [1, 1]]), stats.norm(1, 2)),
    (pt.random.bernoulli, (0.3,), stats.bernoulli(0.3)),
    (pt.random.binomial, (9, 0.3), stats.binom(9, 0.3)),
    (pt.random.betabinom, (9, 2, 3), stats.betabinom(9, 2, 3)),
    (pt.random.poisson, (3,), stats.poisson(3)),
    (pt.random.negative_binomial, (2.5, 0.3), stats.nbinom(2.5, 0.3)),
    (pt.random.geometric, (0.3,), stats.geom(0.3)),
    (pt.random.categorical, ([0.25, 0.5, 0.25],), stats.binom(2, 0.5)),
    (pt.random.multinomial, (9, [0.3, 0.7]), stats.binom(9, 0.3)),
    (pt.random.integers, (1, 4), stats.randint(1, 4)),
    (pm.DiscreteUniform.rv_op, (1, 4), stats.randint(1, 5)),
]


def test_each_native_distribution_has_scipys_cdf():
    assert {type(op) for op, *_ in DRAWS} == set(random._DISTRIBUTIONS)
    rng, outputs = pt.random.shared_rng(seed=0), []
    for op, parameters, _ in DRAWS:
        rng, draws = op(*parameters, size=20_000, rng=rng, return_next_rng=True)
        outputs.append(draws if draws.ndim == 1 else draws[:, 0])
    with sg.config.change_flags(mode="numpy"):  # the samplers' own tests compile them
        found = pytensor.function([], outputs, AS_WRITTEN)()
    for draws, (op, _, exact) in zip(found, DRAWS, strict=True):
        points = exact.ppf(np.linspace(0.02, 0.98, 25))
        np.testing.assert_allclose(
            (draws[:, None] <= points).mean(0), exact.cdf(points), atol=0.015, err_msg=op.name
        )
    assert abs(np.corrcoef(found[:7]) - np.eye(7)).max() < 0.04


def test_draws_follow_their_seed_and_differ_at_each_step():
    walk = pm.AR.dist([1.0], 1, init_dist=pm.VonMises.dist(0, 2), shape=(2, 400))
    with pytest.warns(symgraph.pymc.FallbackWarning, match="VonMisesRV"):
        a, b, c = (pm.draw(walk, 2, random_seed=seed, mode="SYMGRAPH") for seed in (1, 1, 2))
    np.testing.assert_array_equal(a, b)
    assert len(np.unique([a, c])) == 2 * a.size
    assert np.diff(a).std() == pytest.approx(1, abs=0.07)


def test_pymcs_other_methods():
    seen, options = np.array([1.0, 2.0, 3.0]), {"random_seed": 1, "backend": "SYMGRAPH"}
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), 1, observed=seen)
        best = pm.find_MAP(progressbar=False, compile_kwargs={"mode": "SYMGRAPH"})
        fitted = pm.fit(3000, obj_optimizer=pm.adam(learning_rate=0.01), progressbar=False, **options)
        prior = pm.sample_prior_predictive(500, **options)
        trace = symgraph.pymc.sample(250, chains=2, progressbar=False, random_seed=1)
        predicted = pm.sample_posterior_predictive(trace, progressbar=False, **options)
    assert best["mu"] == pytest.approx(1.5)
    assert [*fitted.mean.eval(), *fitted.std.eval()] == pytest.approx([1.5, 0.5], abs=0.15)
    assert float(prior.prior_predictive.y.var()) == pytest.approx(2, abs=0.3)
    y = predicted.posterior_predictive.y
    assert [float(y.mean()), float(y.var())] == pytest.approx([1.5, 1.25], abs=0.2)


def test_a_simulators_density_is_random():
    with pm.Model() as model:
        pm.Simulator("y", lambda rng, mu, size: rng.normal(mu, 1, size), pm.Flat("mu"), observed=np.zeros(50))
    with pytest.warns(symgraph.pymc.FallbackWarning):
        f = model.compile_logp(mode="SYMGRAPH")
        with pytest.raises(NotImplementedError, match="random"):
            symgraph.pymc.compile(model)
    assert f({"mu": 0.0}) != f({"mu": 0.0}) > f({"mu": 3.0})
