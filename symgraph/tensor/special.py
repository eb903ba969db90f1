"""Inverse error functions, gamma functions and Bessel functions. SciPy computes them, so they do not fuse."""

from typing import Any

from symgraph.graph.variable import Variable
from symgraph.ops.base import promoted
from symgraph.ops.host import Polygamma
from symgraph.ops.special import Special
from symgraph.tensor.elementwise import as_float

__all__ = [
    "chi2sf", "erfcinv", "erfcx", "erfinv", "gamma", "gammainc", "gammaincc", "gammal", "gammau", "i0",
    "i1", "iv", "j0", "j1", "jv", "tri_gamma",
]  # fmt: skip


def _special(name: str, *arguments: Any) -> Variable:
    return Special(name)(*map(as_float, promoted(*arguments)))


def erfcx(a: Any) -> Variable:
    return _special("erfcx", a)


def erfinv(a: Any) -> Variable:
    return _special("erfinv", a)


def erfcinv(a: Any) -> Variable:
    return _special("erfcinv", a)


def gamma(a: Any) -> Variable:
    return _special("gamma", a)


def tri_gamma(a: Any) -> Variable:
    return Polygamma(1)(as_float(a))


def gammainc(k: Any, x: Any) -> Variable:
    """The regularised lower incomplete gamma function."""
    return _special("gammainc", k, x)


def gammaincc(k: Any, x: Any) -> Variable:
    """1 - gammainc(k, x), with no cancellation."""
    return _special("gammaincc", k, x)


def gammal(k: Any, x: Any) -> Variable:
    """The lower incomplete gamma function."""
    return gammainc(k, x) * gamma(k)


def gammau(k: Any, x: Any) -> Variable:
    """The upper incomplete gamma function."""
    return gammaincc(k, x) * gamma(k)


def chi2sf(x: Any, k: Any) -> Variable:
    """The chance that a chi-squared variable with `k` degrees of freedom exceeds `x`."""
    return gammaincc(as_float(k) / 2, as_float(x).clip(0, None) / 2)


def jv(v: Any, x: Any) -> Variable:
    """The Bessel function of the first kind, of order `v`."""
    return _special("jv", v, x)


def iv(v: Any, x: Any) -> Variable:
    """The modified Bessel function of the first kind, of order `v`."""
    return _special("iv", v, x)


def j0(x: Any) -> Variable:
    return jv(0, x)


def j1(x: Any) -> Variable:
    return jv(1, x)


def i0(x: Any) -> Variable:
    return iv(0, x)


def i1(x: Any) -> Variable:
    return iv(1, x)
