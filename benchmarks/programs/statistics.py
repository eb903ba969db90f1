"""Models from statistics: a negative log likelihood and its gradient, in float64."""

import numpy as np

from benchmarks.workload import DIVIDE, EXP, LOG, doubles, gradient_of, rng


def full_mixture(n=10_000, components=25, d=10):
    """Gaussians with full covariances, each given by a triangular root of its precision."""

    def loss(ops, logits, means, below, log_diagonal, x, is_below, identity):
        roots = below * is_below + identity * ops.exp(log_diagonal)[:, None]
        whitened = ops.einsum("nck,cjk->ncj", x[:, None] - means, roots)
        joint = logits - ops.logsumexp(logits) + log_diagonal.sum(axis=1) - (whitened**2).sum(axis=2) / 2
        return -ops.logsumexp(joint).sum()

    parameters = {"logits": doubles(1, components), "means": doubles(1, components, d)}
    parameters |= {"below": doubles(0.1, components, d, d), "log_diagonal": doubles(0.1, components, d)}
    data = {"x": doubles(1, n, d), "is_below": np.tri(d, k=-1), "identity": np.eye(d)}
    return gradient_of(loss, n * components * (2 * d * d + 4 * d + EXP), parameters, data)


def hierarchical(n=919, groups=85):
    """A regression whose intercept and slope vary by group, over one flat vector as a sampler has it."""

    def loss(ops, flat, group, x, y):
        means, log_spreads, log_noise = flat[:2], flat[2:4], flat[4]
        intercepts, slopes = (
            means[k] + ops.exp(log_spreads[k]) * flat[5 + k * groups : 5 + (k + 1) * groups] for k in (0, 1)
        )
        errors = (intercepts[group] + slopes[group] * x - y) / ops.exp(log_noise)
        prior = (flat[5:] ** 2).sum() / 2 + ops.softplus(2 * flat[:5]).sum()
        return (errors**2).sum() / 2 + n * log_noise + prior

    data = {"group": rng.randint(groups, size=n), "x": doubles(1, n), "y": doubles(1, n)}
    return gradient_of(loss, 10 * n, {"flat": doubles(0.3, 5 + 2 * groups)}, data)


def counts(rows=20_000, d=8):
    """Negative binomial regression, with a model for the dispersion too."""

    def loss(ops, for_mean, for_dispersion, features, seen):
        mean, dispersion = ops.exp(features @ for_mean), ops.exp(features @ for_dispersion)
        ways, both = ops.gammaln(seen + dispersion) - ops.gammaln(dispersion), mean + dispersion
        return -(ways + dispersion * ops.log(dispersion / both) + seen * ops.log(mean / both)).sum()

    parameters = {name: doubles(0.2, d) for name in ("for_mean", "for_dispersion")}
    data = {"features": doubles(1, rows, d), "seen": rng.poisson(3, rows).astype(float)}
    return gradient_of(loss, rows * (4 * d + 2 * EXP + 6 * LOG + 6 * DIVIDE), parameters, data)


def kalman(steps=300):
    """A linear state-space model with four states and two observations."""

    def loss(ops, transition, sensor, log_noise, series, identity, sensor_noise, origin, zero):
        def update(observed, total, mean, covariance):
            mean = transition @ mean
            covariance = transition @ covariance @ transition.T + ops.diag(ops.exp(log_noise))
            innovation, seen = observed - sensor @ mean, sensor @ covariance
            variance = seen @ sensor.T + sensor_noise
            gain = ops.solve(variance, seen).T
            term = (ops.sum(innovation * ops.solve(variance, innovation)) + ops.logdet(variance)) / 2
            return [total + term, mean + gain @ innovation, covariance - gain @ seen]

        return ops.fold(update, series, zero, origin, identity)[0]

    parameters = {"transition": doubles(0.3, 4, 4), "sensor": doubles(1, 2, 4), "log_noise": doubles(1, 4)}
    data = {"series": doubles(1, steps, 2), "identity": np.eye(4), "sensor_noise": np.eye(2)}
    data |= {"origin": np.zeros(4), "zero": np.zeros(())}
    return gradient_of(loss, 800 * steps, parameters, data, loops=True, is_tiny=True)


def _squared_exponential(ops, a, b, log_scales):
    scales = ops.exp(log_scales)
    return ops.exp(-(((a * scales)[:, None] - b * scales) ** 2).sum(axis=2) / 2)


def _gaussian_process(n, d=4):
    """The marginal likelihood, with a length scale for each feature."""

    def loss(ops, log_scales, log_height, log_noise, x, y, identity):
        covariance = ops.exp(log_height) * _squared_exponential(ops, x, x, log_scales)
        factor = ops.cholesky(covariance + ops.exp(log_noise) * identity)
        return (ops.solve_lower(factor, y) ** 2).sum() / 2 + ops.log(factor.diagonal()).sum()

    parameters = {"log_scales": doubles(0.1, d), "log_height": np.array(0.1), "log_noise": np.array(-1.0)}
    data = {"x": doubles(1, n, d), "y": doubles(1, n, 1), "identity": np.eye(n)}
    return gradient_of(loss, n**3 / 2 + n * n * (4 * d + EXP), parameters, data)


def gp_small():
    return _gaussian_process(30)


def gp_large():
    return _gaussian_process(800)


def small_solves(n=20_000):
    """A determinant and a solve for each of many 3-by-3 matrices."""

    def loss(ops, mixing, roots, right, identity):
        mixed = roots @ mixing
        matrices = mixed @ mixed.mT + identity
        return ops.logdet(matrices).mean() + (ops.solve(matrices, right) ** 2).mean()

    data = {"roots": doubles(1, n, 3, 3), "right": doubles(1, n, 3, 1), "identity": np.eye(3)}
    return gradient_of(loss, n * (180 + LOG + 3 * DIVIDE), {"mixing": doubles(1, 3, 3)}, data)


def hidden_markov(steps=400, series=12, states=6):
    """The forward algorithm in logarithms, with Gaussian emissions."""

    def loss(ops, moves, means, log_spreads, y, start):
        log_moves = moves - ops.logsumexp(moves)[:, None]

        def advance(seen, belief):
            emitted = -(((seen[:, None] - means) * ops.exp(-log_spreads)) ** 2) / 2 - log_spreads
            return [ops.logsumexp(belief[:, None] + log_moves.T) + emitted]

        return -ops.logsumexp(ops.fold(advance, y, start)[0]).sum()

    parameters = {"moves": doubles(1, states, states), "means": doubles(1, states)}
    parameters["log_spreads"] = doubles(0.2, states)
    data = {"y": doubles(1, steps, series), "start": np.full((series, states), -np.log(states))}
    operations = steps * series * states * (states * (EXP + 6) + LOG + 10)
    return gradient_of(loss, operations, parameters, data, loops=True)


def survival(n=50_000, d=15):
    """Cox's partial likelihood, with the latest time first."""

    def loss(ops, slopes, x, died):
        risk = x @ slopes
        return -(died * (risk - ops.log(ops.cumsum(ops.exp(risk), 0)))).sum()

    data = {"x": doubles(1, n, d), "died": (rng.random(n) < 0.6).astype(float)}
    return gradient_of(loss, n * (2 * d + EXP + LOG + DIVIDE + 6), {"slopes": doubles(0.2, d)}, data)


def item_response(people=3000, items=45):
    """Right and wrong answers. Each item has a difficulty, a sharpness and a chance of a lucky guess."""

    def loss(ops, ability, difficulty, log_sharpness, guessing, is_right):
        lucky = ops.sigmoid(guessing)
        chance = lucky + (1 - lucky) * ops.sigmoid(ops.exp(log_sharpness) * (ability[:, None] - difficulty))
        return (ability**2).sum() / 2 - ops.where(is_right, ops.log(chance), ops.log1p(-chance)).sum()

    parameters = {name: doubles(0.5, items) for name in ("difficulty", "log_sharpness", "guessing")}
    parameters["ability"] = doubles(1, people)
    operations = people * items * (EXP + LOG + 2 * DIVIDE + 12)
    return gradient_of(loss, operations, parameters, {"is_right": rng.random((people, items)) < 0.6})


def sparse_gp(n=5000, inducing=60, d=5):
    """Titsias's bound on a Gaussian process's likelihood, with unit height."""

    def loss(ops, points, log_scales, log_noise, x, y, identity):
        noise = ops.exp(log_noise)
        factor = ops.cholesky(_squared_exponential(ops, points, points, log_scales) + 1e-6 * identity)
        A = ops.solve_lower(factor, _squared_exponential(ops, points, x, log_scales)) / noise
        inner = ops.cholesky(identity + A @ A.T)
        fit = (y**2).sum() - (ops.solve_lower(inner, A @ y) ** 2).sum()
        return ops.log(inner.diagonal()).sum() + n * log_noise + ((fit + n) / noise**2 - (A**2).sum()) / 2

    parameters = {
        "points": doubles(1, inducing, d),
        "log_scales": doubles(0.1, d),
        "log_noise": np.array(-0.5),
    }
    data = {"x": doubles(1, n, d), "y": doubles(1, n, 1), "identity": np.eye(inducing)}
    return gradient_of(loss, n * inducing * (3 * inducing + 4 * d + EXP), parameters, data)
