"""Let sympy solve a damped oscillator, then fit its formula to noisy measurements by Newton's method.

Usage: python examples/formula_fit/formula_fit.py
"""

import numpy as np
import sympy

import symgraph as sg
import symgraph.tensor as T

TRUTH = {"height": 2.0, "damping": 0.3, "frequency": 3.0}


def oscillator():
    """The position of a damped spring that is let go from a height."""
    t, height, damping, frequency = sympy.symbols("t height damping frequency", positive=True)
    x = sympy.Function("x")(t)
    equation = x.diff(t, 2) + 2 * damping * x.diff(t) + (damping**2 + frequency**2) * x
    return sympy.dsolve(equation, ics={x.subs(t, 0): height, x.diff(t).subs(t, 0): 0}).rhs


def fit(formula, times, positions, guess):
    """Each parameter's best value, and its standard error from the curvature of the cost."""
    parameters = {name: sg.shared(value, name) for name, value in guess.items()}
    residuals = sg.from_sympy(formula, parameters, t=times) - positions
    objective = sg.optimize.Objective(T.sum(residuals**2) / 2, list(parameters.values()))
    result = objective.minimize("trust-ncg", tol=1e-6)
    variance = 2 * result.fun / (len(times) - len(guess))
    errors = np.sqrt(variance * np.diag(np.linalg.inv(objective.hessian(result.x))))
    return dict(zip(guess, zip(result.x, errors, strict=True), strict=True))


def measurements(n=400):
    times, (height, damping, frequency) = np.linspace(0, 8, n), TRUTH.values()
    swing = np.cos(frequency * times) + damping / frequency * np.sin(frequency * times)
    return times, height * np.exp(-damping * times) * swing + np.random.default_rng(0).normal(0, 0.05, n)


if __name__ == "__main__":
    formula = oscillator()
    print("x(t) =", formula)
    found = fit(formula, *measurements(), guess={"height": 1.0, "damping": 1.0, "frequency": 2.5})
    for name, (value, error) in found.items():
        print(f"{name:10} {value:.4f} +- {error:.4f}   (truly {TRUTH[name]})")
