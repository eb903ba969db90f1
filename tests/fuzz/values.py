"""The values of a program under construction. Each is evaluated as it is made, so later steps can fit it.

Two correct systems may round a sum or an exponential differently, and a comparison or a floor would magnify
that. So a value may meet a discontinuous op only if it is *bitwise*: made by ops that every system must round
alike. A value is also *exact* if it is a small multiple of 1/64, so that even its sums are bitwise.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.evaluation import evaluate, observing
from symgraph.ops import scalar
from symgraph.ops.indexing import Pad, Scatter, may_repeat
from symgraph.ops.reductions import Max, Min
from symgraph.ops.scan import Scan
from symgraph.ops.sorting import Sort
from symgraph.ops.views import SumTo

FLOATS = ["float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for bits in (64, 32, 16, 8) for sign in ("", "u")]
LENGTHS = [5, 17, 2, 3, 33, 1, 9, 16, 0, 4, 7, 8, 15, 31, 32, 40, 63, 64, 65, 130, 301, 70_001]
MAX_ELEMENTS = 150_000
MAX_INEXACT = 1e6  # the size of a step's result, in a general program
_MAX_EVALUATIONS = 3000
_KINDS = ("input", "shared", "input", "static", "constant")


class Unfit(Exception):
    """This step does not suit the value that it was given."""


class Choices(Random):
    """The random numbers of one case. Each step has its own, so that shrinking can leave any of them out."""

    def __init__(self, batch, number=0, left_out=()):
        self.name, self.left_out, self.steps = f"{batch} {number}", left_out, []
        super().__init__(self.name)

    def for_steps(self, count):
        for step in (n for n in range(count) if n not in self.left_out):
            self.steps.append(step)
            self.seed(f"{self.name} {step}")
            yield step
        self.seed(f"{self.name} end")


_CORRECTLY_ROUNDED = "Add Sub Mul Div Sqrt Sqr Neg Abs Sign Floor Ceil Trunc Rint RoundAway ZeroMul GradClip"


class _Watcher:
    """Sees each node that one step evaluates."""

    def __init__(self):
        self.count, self.is_bitwise, self.picks_a_zero = 0, True, False

    def __call__(self, node, inputs, value):
        self.count += 1
        if self.count > _MAX_EVALUATIONS:  # the oracle runs a loop in Python, which for 70,001 takes seconds
            raise Unfit
        op = node.op
        if (
            op is None
            or value.dtype.kind != "f"
            or op.copied_inputs != slice(0)
            or isinstance(op, Scan | Pad)
        ):
            return
        if isinstance(op, Max | Min | Sort) or op in (scalar.Maximum, scalar.Minimum):
            self.picks_a_zero = True  # NumPy does not say which of 0.0 and -0.0
        elif isinstance(op, SumTo):
            self.is_bitwise &= value.shape == inputs[0].shape
        elif isinstance(op, Scatter):
            self.is_bitwise &= not may_repeat(node.inputs[2:])
        else:
            self.is_bitwise &= op.name in _CORRECTLY_ROUNDED.split()


@dataclass(eq=False)
class Value:
    variable: sg.Variable
    array: np.ndarray
    is_exact: bool
    is_bitwise: bool = True
    error_scale: sg.Variable | None = None  # for a sum: the sum of its terms' sizes, in float64

    @property
    def shape(self):
        return self.array.shape

    @property
    def ndim(self):
        return self.array.ndim

    @cached_property
    def dtype(self):
        return self.array.dtype.name

    @property
    def is_float(self):
        return self.dtype in FLOATS


@dataclass
class Builder:
    """For programs of any ops, on numbers of moderate size."""

    choices: Choices
    values: list = field(default_factory=list)
    finals: list = field(default_factory=list)  # may be an output, but not an operand
    recipes: dict = field(default_factory=dict)  # for each leaf: a change of lengths -> fresh data
    arrays: dict = field(default_factory=dict)
    depth: int = 0  # of loops and branches
    is_wide = False

    def __post_init__(self):
        self.reseed()
        self.lengths = [self.pick(LENGTHS) for _ in range(3)]
        self.float = self.pick(FLOATS)
        self.oddity = self.pick([None, None, None, math.nan, math.inf])
        self.has_long_mantissas = self.oddity != math.inf and self.one_in(2)

    def reseed(self):
        self.rng = np.random.default_rng(self.between(0, 1 << 32))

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

    def leaf(self, shape, dtype, bound=None, kinds=_KINDS, within=None):
        """An input, a shared variable or a constant.

        With `bound`, it holds indices into that length. With `within`, it holds floats from that interval.
        """
        has_oddities, rng = self.oddity is not None and self.one_in(2), self.rng
        floats, is_exact = self.floats() if dtype.startswith("float") else (None, True)
        is_exact &= not within

        def recipe(resized=lambda n: n):
            size = tuple(map(resized, shape))
            if within:
                return np.asarray(rng.uniform(*within, size), dtype)
            if bound is not None:
                limit = min(resized(bound), np.iinfo(dtype).max)
                return np.asarray(rng.integers(-limit * (dtype[0] == "i"), max(limit, 1), size), dtype)
            if floats:
                data, odd = floats(size, dtype), [self.oddity, -(self.oddity or 0), -0.0]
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
            return self.known(T.constant(array), array, is_exact)
        static = shape if kind == "static" else (None,) * len(shape)
        variable = sg.shared(array) if kind == "shared" else T.TensorType(dtype, shape=static)()
        self.recipes[variable] = recipe
        return self.known(variable, array, is_exact)

    def floats(self):
        """How to draw a leaf's floats, and whether they are exact."""
        if self.has_long_mantissas and not self.one_in(4):
            return lambda size, dtype: self.rng.uniform(-2, 2, size), False
        return lambda size, dtype: self.rng.integers(-8, 9, size) / 4, True

    def known(self, variable, array, is_exact, is_bitwise=True):
        self.arrays[variable] = array
        self.values.append(Value(variable, array, is_exact, is_bitwise))
        return self.values[-1]

    def operand(self, shape, dtype=None, bitwise=False):
        fitting = [
            x
            for x in self.values
            if x.shape == shape and dtype in (None, x.dtype) and x.is_bitwise >= bitwise
        ]
        return (
            self.pick(fitting[::-1])
            if fitting and not self.one_in(4)
            else self.leaf(shape, dtype or self.dtype())
        )

    def partner(self, x, dtype=None, bitwise=False):
        """An operand that broadcasts against `x`."""
        if self.one_in(2):
            return self.operand(x.shape, dtype, bitwise)
        kept = [axis for axis in range(x.ndim) if not self.one_in(2)]
        y = self.operand(tuple(x.shape[axis] for axis in kept), dtype, bitwise)
        order = [kept.index(axis) if axis in kept else "x" for axis in range(x.ndim)]
        return self.apply(lambda v: v.dimshuffle(order), y)

    def evaluated(self, function, operands):
        watcher = _Watcher()
        try:
            variable = function(*(x.variable for x in operands))
            with observing(watcher):
                (array,) = evaluate([variable], self.arrays)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise Unfit from error
        if array.size > 2 * MAX_ELEMENTS or array.ndim > 5:
            raise Unfit
        return variable, array, watcher

    def apply(self, function, *operands, rounds=False, is_final=False):
        """`rounds` says that the result is not bitwise, even if the operands are exact."""
        if rounds and self.oddity == math.inf and not is_final:
            raise Unfit  # inf times a rounding error could have either sign
        variable, array, watcher = self.evaluated(function, operands)
        if is_final:
            self.finals.append(Value(variable, array, False, False))
            return operands[0]
        if array.dtype.kind != "f":
            return self.known(variable, array, True)
        finite = array[np.isfinite(array)]
        largest = np.abs(finite).max(initial=0)
        is_exact = not rounds and all(x.is_exact for x in operands)
        is_exact &= bool(largest <= 512 and (finite * 64 == np.rint(finite * 64)).all())
        is_bitwise = is_exact or (not rounds and watcher.is_bitwise and all(x.is_bitwise for x in operands))
        if not is_exact and (self.oddity == math.inf or largest > MAX_INEXACT):
            raise Unfit
        if largest <= 100 or is_exact:
            return self.known(variable, array, is_exact, is_bitwise)
        large = Value(variable, array, False, is_bitwise)
        return self.apply(lambda v: v / 2 ** math.ceil(math.log2(largest)), large)

    def kinked(self, function, *operands):
        """Apply a continuous op whose gradient jumps, as a maximum's does at a tie."""
        is_safe = all(x.is_bitwise for x in operands)
        return self.apply(function if is_safe else lambda *v: sg.gradient.zero_grad(function(*v)), *operands)

    def damped(self, result):
        """What a step of a loop ends with. It keeps a rounding error from growing with each step."""
        return T.tanh(result / 8)

    def floating(self, x):
        return x if x.is_float else self.apply(lambda v: T.cast(T.cast(v, "int8"), self.float), x)

    def bitwise(self, x):
        return x if x.is_bitwise else self.operand(x.shape, bitwise=True)


class WideBuilder(Builder):
    """For programs whose every value is bitwise, on numbers from the whole range of their dtypes."""

    is_wide = True

    def floats(self):
        kind, rng = self.pick(["near 1", "near 1", "anywhere", "mixed", "one scale", "few"]), self.rng
        level = rng.random()

        def draw(size, dtype):
            info, fractions = np.finfo(dtype), rng.uniform(-1, 1, size)
            low, high = info.minexp - info.nmant, info.maxexp
            exponents = {
                "anywhere": rng.integers(low, high, size),
                "mixed": rng.integers(low, high, size) * (rng.random(size) < 0.2),
                "one scale": int(low + level * (high - low)),
            }.get(kind, 1)
            # Repeated values give ties, exact zeros and ratios of exactly 1.
            return np.ldexp(rng.choice([0.1, -0.7, 1 / 3], size) if kind == "few" else fractions, exponents)

        return draw, False

    def apply(self, function, *operands, rounds=False, is_final=False):
        variable, array, watcher = self.evaluated(function, operands)
        if not watcher.is_bitwise or (array.dtype.kind == "f" and np.isnan(array).sum() > 0.6 * array.size):
            raise Unfit
        if watcher.picks_a_zero and array.dtype.kind == "f":
            variable, array = variable + 0, np.asarray(array + 0)
        return self.known(variable, array, array.dtype.kind != "f")

    def total(self, function, *operands):
        """An output that sums products of its operands. It may be reordered, so nothing else reads it."""
        variable, array, _ = self.evaluated(function, operands)
        sizes = function(*(abs(T.cast(x.variable, "float64")) for x in operands))
        self.finals.append(Value(variable, array, False, False, sizes))
        return operands[0]

    def damped(self, result):
        return result
