"""A sympy expression as a graph, spelled as a person would, so that the stabilising rules recognise it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from importlib import import_module
from typing import Any

import symgraph.tensor as T
from symgraph.graph.variable import COMPLEX, Variable
from symgraph.ops.base import as_variable, convert
from symgraph.ops.custom import array_op
from symgraph.ops.scalar import ZeroMul
from symgraph.ops.views import Broadcast, sizes_of
from symgraph.symbolic.names import SAME_FUNCTIONS, SAME_LOGIC
from symgraph.symbolic.through_scipy import scipy_routine
from symgraph.tensor.elementwise import as_float

# Smaller integers stay integers. A ratio of larger ones becomes one float, as its parts might overflow.
_SHORT = 2**31
_COMPOSED: dict[str, Callable[..., Any]] = {
    "sec": lambda x: 1 / T.cos(x),
    "csc": lambda x: 1 / T.sin(x),
    "cot": lambda x: 1 / T.tan(x),
    "sech": lambda x: 1 / T.cosh(x),
    "csch": lambda x: 1 / T.sinh(x),
    "coth": lambda x: 1 / T.tanh(x),
    "asec": lambda x: T.arccos(1 / x),
    "acsc": lambda x: T.arcsin(1 / x),
    "acot": lambda x: T.arctan(1 / x),
    "asech": lambda x: T.arccosh(1 / x),
    "acsch": lambda x: T.arcsinh(1 / x),
    "acoth": lambda x: T.arctanh(1 / x),
    "sinc": lambda x: T.switch(T.eq(x, 0), 1, T.sin(x) / x),
    "frac": lambda x: x - T.floor(x),
    "Heaviside": lambda x, at_zero: T.switch(T.eq(x, 0), at_zero, as_float(T.sign(x)) / 2 + 0.5),
    "factorial": lambda x: T.gamma(as_float(x) + 1),
    "KroneckerDelta": lambda i, j: T.eq(i, j) * 1,
    "ITE": T.switch,
    "log1p": T.log1p,
    "expm1": T.expm1,
    "besselk": lambda order, x: T.kve(order, x) * T.exp(-x),
    "re": T.real,
    "im": T.imag,
    "conjugate": T.conj,
    "arg": T.angle,
    "UnevaluatedExpr": lambda x: x,
}


def from_sympy(expression: Any, variables: Mapping[Any, Any] | None = None, /, **named: Any) -> Any:
    """The graph of a sympy expression, a matrix of them or a list of them.

    `variables` and the keywords give each symbol, or its name, a variable or a value. They give each
    undefined function a Python function of variables. Tensors broadcast, after a matrix's own axes.
    """
    return _Reader({**(variables or {}), **named}).read_all(expression)


class _Reader:
    def __init__(self, variables: Mapping[Any, Any]) -> None:
        self.sympy, self.variables = import_module("sympy"), variables
        self.known: dict[Any, Variable] = {}

    def read_all(self, expression: Any) -> Any:
        if isinstance(expression, list | tuple):
            return [self.read_all(item) for item in expression]
        if isinstance(expression, str):  # sympy would run it as Python
            raise TypeError("from_sympy takes an expression, not text; sympy.sympify makes one")
        if not isinstance(expression, self.sympy.MatrixBase | self.sympy.NDimArray):
            return self.read(self.sympy.sympify(expression, strict=True))
        items = [self.read(x) for x in self.sympy.flatten(expression.tolist())]
        sizes = sizes_of(T.add(0, *items))
        return T.stack([Broadcast()(x, *sizes) for x in items]).reshape((*expression.shape, *sizes))

    def read(self, e: Any) -> Variable:
        if e not in self.known:
            self.known[e] = as_variable(self._translate(e))
        return self.known[e]

    def _given(self, key: Any) -> Any:
        for candidate in (key, key.name):
            if candidate in self.variables:
                return self.variables[candidate]
        alike = any(getattr(other, "name", None) == key.name for other in self.variables)
        hint = ": the one given has other assumptions" if alike else ""
        raise ValueError(f"from_sympy needs a value for {key.name}{hint}")

    def _translate(self, e: Any) -> Any:
        sympy, name = self.sympy, type(e).__name__
        if e.is_Symbol:
            return self._given(e)
        if isinstance(e, sympy.core.function.AppliedUndef):
            return self._given(e.func)(*map(self.read, e.args))
        if isinstance(e, sympy.logic.boolalg.BooleanAtom):
            return bool(e)
        if e.is_number:
            return self._number(e)
        if e.is_Add:
            return self._sum(e)
        if e.is_Mul or e.is_Pow:
            return self._product(e)
        if name == "Piecewise":
            *pieces, (last, condition) = e.args
            result = self.read(last) if condition is sympy.true else self._piece(last, condition, math.nan)
            for value, condition in reversed(pieces):
                result = self._piece(value, condition, result)
            return result
        if name == "polygamma" and e.args[0].is_Integer and e.args[0] >= 0:
            return T.polygamma(int(e.args[0]), as_float(self.read(e.args[1])))
        if name in _COMPOSED:
            return _COMPOSED[name](*map(self.read, e.args))
        if op := SAME_FUNCTIONS.get(name) or SAME_LOGIC.get(name):
            arguments = [convert(x, "bool") if name in SAME_LOGIC else x for x in map(self.read, e.args)]
            return op(*arguments) if len(arguments) == 1 else reduce(op, arguments)
        if (done := e.doit(deep=False)) != e:  # a derivative, a sum, an integral
            return self.read(done)
        if e.is_Function and all(isinstance(x, sympy.Expr) for x in e.args):
            arguments = [self.read(x) for x in e.args]
            return _special_function(e.func, len(arguments))(as_float(T.add(*arguments)).dtype, *arguments)
        raise NotImplementedError(f"from_sympy cannot convert {name}, in {e}")

    def _piece(self, value: Any, condition: Any, otherwise: Any) -> Variable:
        return T.switch(self.read(condition), self.read(value), otherwise)

    def _number(self, e: Any) -> complex:
        if e.is_Integer and abs(e) < _SHORT:
            return int(e)
        if e is self.sympy.zoo:
            raise ValueError("from_sympy has no number for zoo, the infinity without a direction")
        number = complex(e)
        return number.real if number.imag == 0 or e.is_extended_real or e is self.sympy.nan else number

    def _sum(self, e: Any) -> Variable:
        added = [term for term in e.args if not term.could_extract_minus_sign()]
        taken = [self.read(-term) for term in e.args if term not in added]
        return reduce(T.sub, taken, T.add(*map(self.read, added)) if added else -taken.pop(0))

    def _product(self, e: Any) -> Variable:
        coefficient, rest = e.as_coeff_Mul()
        is_short = coefficient.is_Rational and max(abs(coefficient.p), coefficient.q) < _SHORT
        ratio = coefficient.as_numer_denom() if is_short else (coefficient, 1)
        above, below = ([self.read(self.sympy.S(abs(x)))] * (abs(x) != 1) for x in ratio)
        for factor in self.sympy.Mul.make_args(rest):
            base, power = factor.args if factor.is_Pow else (factor, self.sympy.S.One)
            divides = power.is_number and power.is_negative
            (below if divides else above).append(self._power(base, -power if divides else power))
        result = T.mul(*above) if above else as_variable(1)
        result = result / T.mul(*below) if below else result
        return -result if coefficient.is_negative else result

    def _power(self, base: Any, power: Any) -> Variable:
        x = self.read(base)
        if power == 1:
            return x
        if power == self.sympy.S.Half:
            return T.sqrt(x)
        return x ** self.read(power) if power.is_Integer else (x * 1.0) ** self.read(power)


@cache
def _special_function(function: Any, count: int) -> Callable[..., Variable]:
    """SciPy computes what has no op of ours, and sympy says what its derivative is."""
    sympy = import_module("sympy")
    symbols: Sequence[Any] = sympy.symbols(f"x:{count}")
    compute = scipy_routine(function, count)

    def real(*values: Any, dtype: str) -> Any:
        return compute(*values)

    def grad(g: Variable, *nodes: Variable, dtype: str) -> list[Variable | None]:
        given = dict(zip(symbols, nodes, strict=False))
        return [slope(function(*symbols).diff(x), g, given) for x in symbols]

    def slope(derivative: Any, g: Variable, given: Mapping[Any, Variable]) -> Variable:
        try:
            return ZeroMul(g, from_sympy(derivative, given))
        except NotImplementedError:  # as in the order of a Bessel function
            return ZeroMul(g, math.nan)

    real.__name__ = str(function)
    op = array_op(real, dtype=lambda *_, dtype: dtype, grad=grad, borrow=True)

    def apply(dtype: str, *arguments: Variable) -> Variable:
        if dtype in COMPLEX:
            raise TypeError(f"from_sympy has {function} only for real arguments")
        sizes = sizes_of(T.add(*arguments))
        result: Variable = op(*(Broadcast()(x, *sizes) for x in arguments), dtype=dtype)
        return result

    return apply
