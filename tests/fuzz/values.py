"""The values of a program under construction. Each is evaluated as it is made, so later steps can fit it.

Two correct systems may round differently, and a comparison or a floor would magnify that. So the data are
small multiples of a quarter, and only a value that is still *exact* may meet a discontinuous op.
"""

import itertools
import math
from dataclasses import dataclass, field
from random import Random

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.evaluation import evaluate, observing

FLOATS = ["float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for bits in (64, 32, 16, 8) for sign in ("", "u")]
LENGTHS = [5, 17, 2, 3, 33, 1, 9, 16, 0, 4, 7, 8, 15, 31, 32, 40, 63, 64, 65, 130, 301, 70_001]
MAX_ELEMENTS = 150_000
_MAX_EVALUATIONS = 3000


class Unfit(Exception):
    """This step does not suit the value that it was given."""


def _patience():
    """The oracle runs a loop in Python, which for a mask of 70,001 takes many seconds."""
    count = itertools.count()

    def observe(*_):
        if next(count) > _MAX_EVALUATIONS:
            raise Unfit

    return observe


@dataclass
class Value:
    variable: sg.Variable
    array: np.ndarray
    is_exact: bool

    @property
    def shape(self):
        return self.array.shape

    @property
    def ndim(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype.name

    @property
    def is_float(self):
        return self.dtype in FLOATS


@dataclass
class Builder:
    choices: Random  # Hypothesis's, so that it can shrink them
    values: list = field(default_factory=list)
    finals: list = field(default_factory=list)  # may be an output, but not an operand
    recipes: dict = field(default_factory=dict)  # for each leaf: a change of lengths -> fresh data
    arrays: dict = field(default_factory=dict)
    depth: int = 0  # of loops and branches

    def __post_init__(self):
        self.rng = np.random.default_rng(self.between(0, 1 << 32))
        self.lengths = [self.pick(LENGTHS) for _ in range(3)]
        self.float = self.pick(FLOATS)
        self.oddity = self.pick([None, None, None, math.nan, math.inf])

    def pick(self, items):
        return items[self.between(0, len(items) - 1)]

    def between(self, low, high):
        return self.choices.randint(low, high)

    def one_in(self, count):
        return self.between(1, count) == count

    def axis(self, x):
        if not x.ndim:
            raise Unfit
        return self.between(0, x.ndim - 1)

    def length(self, beside=()):
        """One of the program's lengths, that an array of shape `beside` can be multiplied by."""
        room = MAX_ELEMENTS // math.prod(max(n, 1) for n in beside)
        return self.pick([n for n in self.lengths if n <= room] or [min(room, 2)])

    def shape(self, ndim):
        shape = ()
        for _ in range(ndim):
            shape += (self.length(shape),)
        return shape

    def dtype(self):
        return self.pick(FLOATS + INTEGERS + ["bool"]) if self.one_in(4) else self.float

    def leaf(self, shape, dtype, bound=None, kinds=("input", "shared", "input", "static", "constant")):
        """An input, a shared variable or a constant. With `bound`, it holds indices into that length."""
        has_oddities, rng = self.oddity is not None and self.one_in(2), self.rng

        def recipe(resized=lambda n: n):
            size = tuple(map(resized, shape))
            if bound is not None:
                limit = min(resized(bound), np.iinfo(dtype).max)
                return np.asarray(rng.integers(-limit * (dtype[0] == "i"), max(limit, 1), size), dtype)
            if dtype in FLOATS:
                data, odd = rng.integers(-8, 9, size) / 4, [self.oddity, -(self.oddity or 0), -0.0]
            elif dtype == "bool":
                return np.asarray(rng.random(size) < 0.5)
            else:
                data, odd = (
                    rng.integers(-4 * (dtype[0] == "i"), 5, size),
                    [np.iinfo(dtype).min, np.iinfo(dtype).max],
                )
            data = np.array(data, dtype)
            if has_oddities and data.size:
                data.flat[rng.integers(data.size, size=len(odd))] = np.array(odd, dtype)
            return data

        array, kind = recipe(), self.pick(kinds)
        if kind == "constant":
            return self.known(T.constant(array), array, True)
        static = shape if kind == "static" else (None,) * len(shape)
        variable = sg.shared(array) if kind == "shared" else T.TensorType(dtype, shape=static)()
        self.recipes[variable] = recipe
        return self.known(variable, array, True)

    def known(self, variable, array, is_exact):
        self.arrays[variable] = array
        self.values.append(Value(variable, array, is_exact))
        return self.values[-1]

    def operand(self, shape, dtype=None, exact=False):
        fitting = [
            x for x in self.values if x.shape == shape and dtype in (None, x.dtype) and x.is_exact >= exact
        ]
        return (
            self.pick(fitting[::-1])
            if fitting and not self.one_in(4)
            else self.leaf(shape, dtype or self.dtype())
        )

    def partner(self, x, dtype=None, exact=False):
        """An operand that broadcasts against `x`."""
        if self.one_in(2):
            return self.operand(x.shape, dtype, exact)
        kept = [axis for axis in range(x.ndim) if not self.one_in(2)]
        y = self.operand(tuple(x.shape[axis] for axis in kept), dtype, exact)
        order = [kept.index(axis) if axis in kept else "x" for axis in range(x.ndim)]
        return self.apply(lambda v: v.dimshuffle(order), y)

    def apply(self, function, *operands, rounds=False, is_final=False):
        """`rounds` says that the result is inexact even if the operands are exact."""
        if rounds and self.oddity == math.inf and not is_final:
            raise Unfit  # inf times a rounding error could have either sign
        try:
            variable = function(*(x.variable for x in operands))
            with observing(_patience()):
                (array,) = evaluate([variable], self.arrays)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise Unfit from error
        if array.size > 2 * MAX_ELEMENTS or array.ndim > 5:
            raise Unfit
        is_exact = not rounds and all(x.is_exact for x in operands)
        if is_final:
            self.finals.append(Value(variable, array, False))
            return operands[0]
        if array.dtype.kind != "f":
            return self.known(variable, array, True)
        finite = array[np.isfinite(array)]
        largest = np.abs(finite).max(initial=0)
        is_exact &= bool(largest <= 512 and (finite * 64 == np.rint(finite * 64)).all())
        if not is_exact and (self.oddity == math.inf or largest > 1e6):
            raise Unfit
        if largest <= 100 or is_exact:
            return self.known(variable, array, is_exact)
        return self.apply(lambda v: v / 2 ** math.ceil(math.log2(largest)), Value(variable, array, False))

    def kinked(self, function, *operands):
        """Apply a continuous op whose gradient jumps, as a maximum's does at a tie."""
        is_safe = all(x.is_exact for x in operands)
        return self.apply(function if is_safe else lambda *v: sg.gradient.zero_grad(function(*v)), *operands)

    def floating(self, x):
        return x if x.is_float else self.apply(lambda v: T.cast(T.cast(v, "int8"), self.float), x)

    def exact(self, x):
        return x if x.is_exact else self.operand(x.shape, exact=True)
