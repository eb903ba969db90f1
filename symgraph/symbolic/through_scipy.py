"""SciPy's routine for a sympy function that has no op of ours."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

_MAX_DEGREE = 2**31  # a whole degree below this fits the integer that SciPy takes on every platform

# sympy's `lambdify` spells the first two as ratios of gammas, which overflow or meet poles. For the others,
# SciPy returns a finite number outside its domain. Each takes `scipy.special` first.
_ROUTINES: dict[str, Callable[..., Any]] = {
    "binomial": lambda special, n, k: special.binom(n, k),
    "FallingFactorial": lambda special, x, k: special.poch(x - k + 1, k),
    "Ci": lambda special, x: np.where(x < 0, np.nan, special.sici(x)[1]),
    "assoc_legendre": lambda special, n, m, x: np.where(
        (abs(x) > 1) & (n % 1 != 0), np.nan, special.lpmv(m, n, x)
    ),
}


def scipy_routine(function: Any, count: int) -> Callable[..., Any]:
    """A function of `count` real arrays of one shape. It gives NaN where the value is complex."""
    sympy = import_module("sympy")
    symbols = sympy.symbols(f"x:{count}")
    try:
        if function.__name__ in _ROUTINES:
            compute = partial(_ROUTINES[function.__name__], import_module("scipy.special"))
        else:
            compute = sympy.lambdify(symbols, function(*symbols), "scipy")
        with np.errstate(all="ignore"):
            compute(*[np.ones(2)] * count)
    except (NameError, NotImplementedError, RecursionError, TypeError, ValueError):
        raise NotImplementedError(f"from_sympy cannot convert {function}: SciPy does not have it") from None
    if issubclass(function, sympy.functions.special.polynomials.OrthogonalPolynomial):
        compute = partial(_polynomial, compute)

    def real(*values: Any) -> Any:
        result = compute(*(np.asarray(x, float) for x in values))  # on small integers, NumPy takes float16
        return np.where(np.imag(result) == 0, np.real(result), np.nan)

    return real


def _polynomial(compute: Callable[..., Any], degree: Any, *rest: Any) -> Any:
    """SciPy runs a recurrence for an integer degree. For a float it sums a series, which cancels."""
    is_whole = (degree >= 0) & (degree < _MAX_DEGREE) & (degree % 1 == 0)
    by_recurrence = compute(np.where(is_whole, degree, 0).astype("long"), *rest)
    return np.where(is_whole, by_recurrence, compute(np.where(is_whole, 0, degree), *rest))
