"""The rarer special functions, which SciPy computes for the native program."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

from symgraph.graph.sizes import Dims, Operand, Sizes
from symgraph.graph.variable import Array, Variable, rejection
from symgraph.ops.host import HostOp
from symgraph.ops.scalar import Digamma, Exp, Gammaln, Log
from symgraph.ops.views import SumTo, sizes_of


class Special(HostOp):
    """The function of this name in `scipy.special`. Only its last argument has a derivative."""

    function: str

    def weak(self, *inputs: Variable) -> bool:
        return all(x.type.weak for x in inputs)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return sizes.broadcast([x.shape for x in inputs], "cannot broadcast {0} with {1}")

    def evaluate(self, *values: Array) -> Any:
        return getattr(import_module("scipy.special"), self.function)(*values)

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        *parameters, x = node.inputs
        if position < len(parameters):
            problem = f"{self.function} has no derivative in its first argument, {{0}}"
            raise rejection(problem, *parameters, kind=NotImplementedError)
        return SumTo()(g * _SLOPES[self.function](*node.inputs, node), *sizes_of(x))


class PoissonQuantile(HostOp):
    """PoissonQuantile(chances, rates): the smallest counts whose cumulative chances are at least those."""

    def evaluate(self, *values: Array) -> Any:
        return import_module("scipy.stats").poisson.ppf(*values)


def _neighbours(name: str, order: Variable, x: Variable, sign: int) -> Variable:
    """The slope of a Bessel function, from those of the orders on either side."""
    return (Special(name)(order - 1, x) + sign * Special(name)(order + 1, x)) / 2


def _gamma_density(k: Variable, x: Variable) -> Variable:
    return Exp((k - 1) * Log(x) - x - Gammaln(k))


_HALF_ROOT_PI = math.sqrt(math.pi) / 2
_SLOPES: dict[str, Callable[..., Variable]] = {
    "erfcx": lambda x, out: 2 * x * out - 1 / _HALF_ROOT_PI,
    "erfinv": lambda x, out: _HALF_ROOT_PI * Exp(out * out),
    "erfcinv": lambda x, out: -_HALF_ROOT_PI * Exp(out * out),
    "gamma": lambda x, out: out * Digamma(x),
    "gammainc": lambda k, x, out: _gamma_density(k, x),
    "gammaincc": lambda k, x, out: -_gamma_density(k, x),
    "jv": lambda order, x, out: _neighbours("jv", order, x, -1),
    "iv": lambda order, x, out: _neighbours("iv", order, x, 1),
}
