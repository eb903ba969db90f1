"""A model for each of PyMC's distributions and transforms.

A case's name starts with the distribution's. It has ordinary values for the distribution's variable, `x`, and
for its parameters. The test makes each of those a free variable, but observes an `x` of integers.
"""

import numpy as np
import pymc as pm
import pymc.dims
import pytensor
import pytensor.tensor as pt
import scipy.sparse
from pymc.distributions import transforms

REAL, POSITIVE, UNIT, COUNTS = [-1.3, 0.2, 2.5], [0.3, 1.2, 4.0], [0.1, 0.55, 0.9], [0, 1, 7]
WEIGHTS, COV = [0.2, 0.5, 0.3], np.array([[2.0, 0.3, -0.4], [0.3, 1.0, 0.2], [-0.4, 0.2, 1.5]])
CHOL, ROWS = np.linalg.cholesky(COV), [[0.3, -1.0, 0.8], [1.5, 0.1, -0.2]]
PATH, SERIES = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]), [0.4, -0.3, 0.9, 1.4, 0.2]

# Each has the values of x, then the parameters that are differentiated, then the other arguments.
PLAIN = {
    "AsymmetricLaplace": (REAL, dict(kappa=0.7, mu=0.3, b=1.4)),
    "Bernoulli": ([0, 1, 1], dict(p=0.3)),
    "Bernoulli by logit": ([0, 1, 1], dict(logit_p=0.3)),
    "Beta": (UNIT, dict(alpha=1.5, beta=2.5)),
    "BetaBinomial": (COUNTS, dict(alpha=1.5, beta=2.5), dict(n=7)),
    "Binomial": (COUNTS, dict(p=0.3), dict(n=7)),
    "CAR": (REAL, dict(mu=REAL[::-1], alpha=0.5, tau=1.3), dict(W=PATH)),
    "CAR with a sparse matrix": (
        REAL,
        dict(mu=REAL[::-1], alpha=0.5, tau=1.3),
        dict(W=scipy.sparse.csr_matrix(PATH)),
    ),
    "Cauchy": (REAL, dict(alpha=0.3, beta=1.4)),
    "ChiSquared": (POSITIVE, dict(nu=3.5)),
    "DiracDelta": ([2, 2], {}, dict(c=2)),
    "Dirichlet": (WEIGHTS, dict(a=POSITIVE)),
    "DirichletMultinomial": (COUNTS, dict(a=POSITIVE), dict(n=8)),
    "DiscreteUniform": (COUNTS, {}, dict(lower=0, upper=9)),
    "DiscreteWeibull": (COUNTS, dict(q=0.6, beta=0.9)),
    "ExGaussian": (REAL, dict(mu=0.3, sigma=1.4, nu=0.8)),
    "Exponential": (POSITIVE, dict(lam=1.4)),
    "Flat": (REAL, {}),
    "GARCH11": (SERIES, dict(omega=0.5, alpha_1=0.2, beta_1=0.3, initial_vol=0.9)),
    "Gamma": (POSITIVE, dict(alpha=2.5, beta=1.4)),
    "Geometric": ([1, 2, 9], dict(p=0.3)),
    "Gumbel": (REAL, dict(mu=0.3, beta=1.4)),
    "HalfCauchy": (POSITIVE, dict(beta=1.4)),
    "HalfFlat": (POSITIVE, {}),
    "HalfNormal": (POSITIVE, dict(sigma=1.4)),
    "HalfStudentT": (POSITIVE, dict(nu=3.5, sigma=1.4)),
    "HurdleGamma": ([0.0, 1.2, 4.0], dict(psi=0.6, alpha=2.5, beta=1.4)),
    "HurdleLogNormal": ([0.0, 1.2, 4.0], dict(psi=0.6, mu=0.3, sigma=1.4)),
    "HurdleNegativeBinomial": (COUNTS, dict(psi=0.6, mu=2.5, alpha=1.4)),
    "HurdlePoisson": (COUNTS, dict(psi=0.6, mu=2.5)),
    "HyperGeometric": (COUNTS, {}, dict(N=30, k=10, n=8)),
    "ICAR": (REAL, dict(sigma=1.4), dict(W=PATH)),
    "Interpolated": (UNIT, {}, dict(x_points=np.linspace(0, 1, 5), pdf_points=np.array([1, 3, 2, 5, 1.0]))),
    "InverseGamma": (POSITIVE, dict(alpha=2.5, beta=1.4)),
    "Kumaraswamy": (UNIT, dict(a=1.5, b=2.5)),
    "Laplace": (REAL, dict(mu=0.3, b=1.4)),
    "LogNormal": (POSITIVE, dict(mu=0.3, sigma=1.4)),
    "Logistic": (REAL, dict(mu=0.3, s=1.4)),
    "LogitNormal": (UNIT, dict(mu=0.3, sigma=1.4)),
    "Moyal": (REAL, dict(mu=0.3, sigma=1.4)),
    "NegativeBinomial": (COUNTS, dict(mu=2.5, alpha=1.4)),
    "Normal": (REAL, dict(mu=0.3, sigma=1.4)),
    "OrderedLogistic": ([0, 1, 3], dict(eta=0.4, cutpoints=REAL)),
    "OrderedMultinomial": ([2, 0, 1, 4], dict(eta=0.4, cutpoints=REAL), dict(n=7)),
    "OrderedProbit": ([0, 1, 3], dict(eta=0.4, cutpoints=REAL, sigma=1.4)),
    "Pareto": (POSITIVE, dict(alpha=2.5, m=0.2)),
    "Poisson": (COUNTS, dict(mu=2.5)),
    "Rice": (POSITIVE, dict(nu=0.8, sigma=1.4)),
    "SkewNormal": (REAL, dict(alpha=1.7, mu=0.3, sigma=1.4)),
    "SkewStudentT": (REAL, dict(a=1.5, b=2.5, mu=0.3, sigma=1.4)),
    "StickBreakingWeights": (WEIGHTS, dict(alpha=1.4), dict(K=2)),
    "StudentT": (REAL, dict(nu=3.5, mu=0.3, sigma=1.4)),
    "Triangular": (REAL, dict(lower=-2.0, upper=3.0, c=0.5)),
    "TruncatedNormal": (REAL, dict(mu=0.3, sigma=1.4, lower=-2.0, upper=3.0)),
    "Uniform": (REAL, dict(lower=-2.0, upper=3.0)),
    "VonMises": (REAL, dict(mu=0.3, kappa=1.4)),
    "Wald": (POSITIVE, dict(mu=1.3, lam=2.4)),
    "Weibull": (POSITIVE, dict(alpha=1.5, beta=2.5)),
    "ZeroInflatedBinomial": (COUNTS, dict(psi=0.6, p=0.3), dict(n=7)),
    "ZeroInflatedNegativeBinomial": (COUNTS, dict(psi=0.6, mu=2.5, alpha=1.4)),
    "ZeroInflatedPoisson": (COUNTS, dict(psi=0.6, mu=2.5)),
    "ZeroSumNormal": ([0.5, -0.25, -0.25], dict(sigma=1.4)),
}


def _normal():
    return pm.Normal.dist(0, 2)


def _mv_normal():
    return pm.MvNormal.dist(np.zeros(3), np.eye(3))


def _shares(weight):
    return pt.stack([weight, (1 - weight) / 4, (1 - weight) * 0.75])


# Here a function of the parameters gives the arguments.
COMPOSED = {
    "AR": (
        SERIES,
        dict(rho=[0.2, 0.5, -0.3], sigma=1.4),
        lambda **p: dict(p, constant=True, init_dist=_normal()),
    ),
    "Categorical": ([0, 2, 2, 1], dict(w=0.3), lambda w: dict(p=_shares(w))),
    "Categorical by logit": ([0, 2, 2, 1], dict(logit_p=REAL), dict),
    "Censored": (
        [-1.0, 0.2, 2.0],
        dict(mu=0.3, sigma=1.4),
        lambda **p: dict(dist=pm.Normal.dist(**p), lower=-1, upper=2),
    ),
    "Censored Gamma": (
        [0.3, 1.2, 4.0],
        dict(alpha=2.5, beta=1.4),
        lambda **p: dict(dist=pm.Gamma.dist(**p), lower=None, upper=4),
    ),
    "EulerMaruyama": (
        SERIES,
        dict(pull=0.7, noise=1.4),
        lambda pull, noise: dict(
            dt=0.1, sde_fn=lambda x, a, b: (-a * x, b), sde_pars=(pull, noise), init_dist=_normal()
        ),
    ),
    "GaussianRandomWalk": (SERIES, dict(mu=0.3, sigma=1.4), lambda **p: dict(p, init_dist=_normal())),
    "KroneckerNormal": (
        np.ravel(ROWS),
        dict(scale=1.3, sigma=0.6),
        lambda scale, sigma: dict(
            mu=np.zeros(6), covs=[COV[:2, :2], COV + scale * np.diag(POSITIVE)], sigma=sigma
        ),
    ),
    "MatrixNormal": (
        ROWS,
        dict(mu=0.3, scale=1.3),
        lambda mu, scale: dict(mu=mu * np.ones((2, 3)), rowcov=scale * COV[:2, :2], colchol=CHOL),
    ),
    "Mixture": (
        POSITIVE,
        dict(w=0.3, mu=0.3, lam=1.4),
        lambda w, mu, lam: dict(w=[w, 1 - w], comp_dists=[pm.Normal.dist(mu), pm.Exponential.dist(lam)]),
    ),
    "Multinomial": (COUNTS, dict(w=0.3), lambda w: dict(n=8, p=_shares(w))),
    "MvGaussianRandomWalk": (
        ROWS,
        dict(mu=REAL, scale=1.3),
        lambda mu, scale: dict(mu=mu, cov=scale * COV, init_dist=_mv_normal()),
    ),
    "MvNormal": (
        ROWS,
        dict(mu=REAL, jitter=0.3),
        lambda mu, jitter: dict(mu=mu, cov=COV + jitter * np.eye(3)),
    ),
    "MvNormal by a stack of factors": (
        ROWS,
        dict(scale=[0.7, 1.3]),
        lambda scale: dict(mu=np.zeros(3), chol=scale[:, None, None] * CHOL),
    ),
    "MvNormal by precision": (ROWS, dict(mu=REAL, scale=1.3), lambda mu, scale: dict(mu=mu, tau=scale * COV)),
    "MvStudentT": (ROWS, dict(nu=3.5, mu=REAL, scale=1.3), lambda scale, **p: dict(p, scale=scale * COV)),
    "MvStudentTRandomWalk": (
        ROWS,
        dict(nu=3.5, scale=1.3),
        lambda nu, scale: dict(nu=nu, mu=np.zeros(3), scale=scale * COV, init_dist=_mv_normal()),
    ),
    "NormalMixture": (REAL, dict(w=0.3, mu=REAL[::-1], sigma=POSITIVE), lambda w, **p: dict(p, w=_shares(w))),
    "RandomWalk": (
        SERIES,
        dict(b=1.4),
        lambda b: dict(init_dist=_normal(), innovation_dist=pm.Laplace.dist(0, b)),
    ),
    "Truncated": (
        POSITIVE,
        dict(alpha=1.5, beta=2.5),
        lambda **p: dict(dist=pm.Weibull.dist(**p), lower=0.1, upper=5),
    ),
    "Truncated StudentT": (
        REAL,
        dict(nu=3.5, mu=0.3),
        lambda **p: dict(dist=pm.StudentT.dist(**p, sigma=1), lower=-2),
    ),
    "Truncated Poisson": (
        [1, 2, 7],
        dict(mu=2.5),
        lambda mu: dict(dist=pm.Poisson.dist(mu), lower=1, upper=9),
    ),
}


def _arguments(fixed):
    return lambda **parameters: parameters | fixed


CASES = {name: (x, parameters, _arguments(*fixed or [{}])) for name, (x, parameters, *fixed) in PLAIN.items()}
CASES |= COMPOSED

POINTS = np.linspace(0, 3, 6)[:, None]
SEEN = np.sin(2 * POINTS[:, 0])


def _kernel():
    return pm.HalfNormal("height") ** 2 * pm.gp.cov.Matern32(1, pm.LogNormal("length", 0, 0.3))


def _latent(process, *arguments):
    pm.Normal("y", process.prior("f", *arguments), 0.5, observed=SEEN)


def _scanned(rho):
    def step(last, rho):
        x = pm.Normal.dist(rho * last, 1)
        return x, pm.pytensorf.collect_default_updates([x])

    return pytensor.scan(step, outputs_info=[pt.zeros(())], non_sequences=[rho], n_steps=5)[0]


def _with_dims():
    model = pm.modelcontext(None)
    model.add_coords({"group": range(3), "trial": range(4)})
    group = pm.dims.Data("index", np.array([0, 2, 2, 1]), dims="trial")
    effect = pm.dims.ZeroSumNormal("effect", core_dims="group") * pm.dims.HalfNormal("spread")
    share = pm.dims.Dirichlet("share", pm.dims.as_xtensor(np.ones(3), dims=["group"]), core_dims="group")
    seen = pm.dims.as_xtensor(np.array(SERIES[:4]), dims=["trial"])
    pm.dims.StudentT("y", 4, (effect + share).isel(group=group), sigma=1, observed=seen)


def _transformed(transform, distribution=pm.Normal, **options):
    return lambda: distribution("x", **options, shape=3, default_transform=transform)


def _derived(*functions):
    """The density of a function of a random variable comes from the inverse function and its Jacobian."""

    def build():
        mu = pm.Normal("mu", 0, 0.1)
        for number, f in enumerate(functions):
            dist = lambda mu, size, f=f: f(pm.Normal.dist(mu, 1, size=size))  # noqa: E731
            pm.CustomDist(
                f"y{number}",
                mu,
                dist=dist,
                observed=pm.Data(f"seen{number}", 1.2 if f in (pt.cosh, pt.arccos) else 0.6),
            )

    return build


# Each is checked at random points of its unconstrained space, near the origin and far from it.
MODELS = {
    "volatility as a scale": lambda: pm.StudentT(
        "y", pm.HalfNormal("nu"), sigma=pt.exp(pm.Normal("logs", shape=3)), observed=REAL
    ),
    "volatility as a precision": lambda: pm.StudentT(
        "y", 4, lam=pt.exp(-2 * pm.Normal("logs", shape=3)), observed=REAL
    ),
    "regression on many rows": lambda: pm.Bernoulli(
        "y",
        logit_p=pm.Data("rows", np.cos(np.arange(60.0)).reshape(30, 2)) @ pm.Normal("weights", shape=2),
        observed=np.arange(30) % 2,
    ),
    "LKJCholeskyCov CholeskyCovPacked": lambda: pm.MvNormal(
        "y",
        np.zeros(3),
        chol=pm.LKJCholeskyCov("c", n=3, eta=2.0, sd_dist=pm.Exponential.dist(1.0))[0],
        observed=ROWS,
    ),
    "LKJCorr CholeskyCorrTransform": lambda: pm.LKJCorr("c", n=3, eta=2.0),
    "Wishart CholeskyCovTransform": lambda: pm.Wishart("c", nu=4 + pm.HalfNormal("extra"), V=COV),
    "CustomDist DensityDist": lambda: pm.DensityDist(
        "y", pm.Normal("mu"), logp=lambda x, mu: -(abs(x - mu) ** 1.5), observed=REAL
    ),
    "CustomDist by scan": lambda: pm.CustomDist(
        "y", pm.Normal("rho"), dist=lambda rho, size: _scanned(rho), observed=SERIES
    ),
    "missing values": lambda: pm.Normal("y", pm.Normal("mu"), observed=np.array([0.3, np.nan, 1.0])),
    "dims": _with_dims,
    "LogTransform LogOddsTransform CircularTransform": lambda: (
        pm.Gamma("a", 2, 1),
        pm.Beta("b", 2, 3),
        pm.VonMises("c", 0.3, 2),
    ),
    "Interval IntervalTransform": lambda: pm.Uniform(
        "x", pm.Normal("low"), 9 + pm.TruncatedNormal("high", lower=0), shape=2
    ),
    "SimplexTransform ZeroSumTransform": lambda: (
        pm.Dirichlet("a", POSITIVE),
        pm.ZeroSumNormal("b", shape=(2, 3), n_zerosum_axes=2),
    ),
    "LogExpM1": _transformed(transforms.log_exp_m1, pm.HalfNormal),
    "Ordered": _transformed(transforms.ordered, initval=REAL),
    "SumTo1": _transformed(transforms.SumTo1(), initval=WEIGHTS),
    "Chain ChainedTransform": _transformed(
        transforms.Chain([transforms.log, transforms.ordered]), pm.LogNormal, initval=POSITIVE
    ),
    "AbsTransform ExpTransform LocTransform ScaleTransform PowerTransform": _derived(
        pt.abs, pt.exp, lambda x: 2 * x + 1, lambda x: x**3
    ),
    "SinhTransform CoshTransform TanhTransform ArcsinhTransform ArccoshTransform ArctanhTransform": _derived(
        pt.sinh, pt.cosh, pt.tanh, pt.arcsinh, pt.arccosh, pt.arctanh
    ),
    "ArcsinTransform ArccosTransform ArctanTransform": _derived(pt.arcsin, pt.arccos, pt.arctan),
    "ErfTransform ErfcTransform ErfcxTransform ErfinvTransform ErfcinvTransform": _derived(
        pt.erf, pt.erfc, pt.erfcx, pt.erfinv, pt.erfcinv
    ),
    "Latent": lambda: _latent(pm.gp.Latent(cov_func=_kernel()), POINTS),
    "TP": lambda: _latent(pm.gp.TP(scale_func=_kernel(), nu=5), POINTS),
    "HSGP": lambda: _latent(pm.gp.HSGP(m=[4], c=1.5, cov_func=_kernel()), POINTS),
    "HSGPPeriodic": lambda: _latent(
        pm.gp.HSGPPeriodic(m=3, cov_func=pm.gp.cov.Periodic(1, 2.0, pm.LogNormal("length", 0, 0.3))), POINTS
    ),
    "LatentKron": lambda: _latent(
        pm.gp.LatentKron(cov_funcs=[_kernel(), pm.gp.cov.ExpQuad(1, 1.0)]), [POINTS[:3], POINTS[:2]]
    ),
    "Marginal": lambda: pm.gp.Marginal(cov_func=_kernel()).marginal_likelihood(
        "y", POINTS, SEEN, pm.HalfNormal("noise")
    ),
    "MarginalApprox": lambda: pm.gp.MarginalApprox(cov_func=_kernel()).marginal_likelihood(
        "y", POINTS, POINTS[::2], SEEN, 0.5
    ),
    "MarginalKron": lambda: pm.gp.MarginalKron(
        cov_funcs=[_kernel(), pm.gp.cov.ExpQuad(1, 1.0)]
    ).marginal_likelihood("y", [POINTS[:3], POINTS[:2]], SEEN, 0.5),
}
