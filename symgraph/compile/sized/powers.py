"""Powers whose exponents are a constant array of small integers, as polynomial features have."""

from functools import partial, reduce

import numpy as np

from symgraph.compile.sized.local import sized
from symgraph.compile.sized.shapes import Shapes, applied, number_like
from symgraph.graph.variable import Array, Constant, Op, Variable, constant
from symgraph.ops.base import Cast
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar import Div, Eq, Mul, Or, Pow, Sqr, Switch
from symgraph.ops.views import DimShuffle, Iota, positions
from symgraph.rewrites.algebra import LARGEST_UNROLLED_POWER

_MAX_EXPONENTS = 4096


@sized(Elemwise)
def small_whole_powers(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """x ** [0, 1, 2, 3] multiplies the squares of x that each exponent's bits select."""
    # The powers of one number cost little, and float16 has no digits to spare for repeated rounding.
    if op is not Pow or out.dtype not in ("float32", "float64") or not all(x.ndim for x in out.inputs):
        return None
    x, exponents = out.inputs[0], _constant_value(out.inputs[1], shapes)
    if exponents is None or not (np.abs(exponents) <= LARGEST_UNROLLED_POWER).all() or (exponents % 1).any():
        return None
    one, sizes = number_like(1, x), np.abs(exponents).astype(int)
    mask = partial(_mask, longest=shapes.heuristics.max_unrolled_length)
    square = applied(Switch, mask(exponents < 0), applied(Div, one, x), x) if (exponents < 0).any() else x
    factors = []
    for bit in range(max(int(sizes.max(initial=0)).bit_length(), 1)):
        factors.append(applied(Switch, mask(sizes >> bit & 1 == 1), square, one))
        square = applied(Sqr, square)
    return reduce(partial(applied, Mul), factors)


def _mask(flags: Array, longest: int) -> Variable:
    """Along one short axis it is a test of the position, which folds away when the axis is unrolled."""
    if not (flags.any() and flags.size == max(flags.shape) <= longest):
        return constant(flags)
    position = positions(constant(flags.size), int(np.argmax(flags.shape)), flags.ndim)
    return reduce(Or, (Eq(position, place) for place in np.flatnonzero(flags).tolist()))


def _constant_value(x: Variable, shapes: Shapes, depth: int = 6) -> Array | None:
    """The value of a small array that is made from constants, as `arange(4) - 1` is."""
    if not all(isinstance(size, int) for size in shapes[x]) or np.prod(shapes[x]) > _MAX_EXPONENTS:
        return None
    if isinstance(x, Constant):
        return x.data
    if not (
        depth and x.owner and isinstance(x.op, Elemwise | Cast | DimShuffle | Iota) and shapes.are_known(x)
    ):
        return None
    values = [_constant_value(y, shapes, depth - 1) for y in x.inputs]
    if x.op.may_fail(x.owner) or any(y is None for y in values):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(x.op.evaluate(*(y for y in values if y is not None)), x.dtype)
