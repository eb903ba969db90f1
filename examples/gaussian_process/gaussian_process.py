"""A Gaussian process's hyperparameters by L-BFGS on the log marginal likelihood, beside scikit-learn's.

Usage: python examples/gaussian_process/gaussian_process.py
"""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

import symgraph as sg
import symgraph.tensor as T


def log_marginal_likelihood(X, y, variance, lengths, noise):
    scaled, n = X / lengths, X.shape[0]
    K = variance * T.exp(-0.5 * T.sum((scaled[:, None] - scaled) ** 2, axis=2)) + noise * T.eye(n)
    L = T.linalg.cholesky(K)
    whitened = T.linalg.solve_triangular(L, y, lower=True)
    return -0.5 * (whitened @ whitened + n * np.log(2 * np.pi)) - T.log(T.diag(L)).sum()


def fit(points, targets):
    """The logarithms of the variance, each length and the noise, and their log marginal likelihood."""
    X, y, logs = T.dmatrix("X"), T.dvector("y"), sg.shared(np.zeros(points.shape[1] + 2))
    cost = -log_marginal_likelihood(X, y, T.exp(logs[0]), T.exp(logs[1:-1]), T.exp(logs[-1]))
    objective = sg.optimize.Objective(cost, logs, {X: points, y: targets})
    result = objective.minimize("L-BFGS-B", bounds=[np.log([1e-5, 1e5])] * len(objective.x0))
    return logs.get_value(), -result.fun


def fit_with_scikit_learn(points, targets):
    kernel = ConstantKernel() * RBF(np.ones(points.shape[1])) + WhiteKernel()
    return GaussianProcessRegressor(kernel, alpha=0).fit(points, targets)


def measurements(n=120):
    rng = np.random.default_rng(0)
    points = rng.uniform(-3, 3, (n, 2))
    return points, np.sin(2 * points[:, 0]) * np.cos(points[:, 1] / 2) + rng.normal(0, 0.1, n)


if __name__ == "__main__":
    logs, likelihood = fit(*measurements())
    print("variance, lengths, noise:", np.exp(logs).round(4))
    print(f"log marginal likelihood:  {likelihood:.8f}")
    print(f"scikit-learn's:           {fit_with_scikit_learn(*measurements()).log_marginal_likelihood():.8f}")
