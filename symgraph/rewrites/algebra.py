"""Algebra that holds for every value, NaN and the infinities included. So `x * 0` and `x - x` stay."""

import math

import numpy as np

from symgraph.graph.variable import FLOATS, Array, Constant, Variable, constant
from symgraph.ops import scalar as ops
from symgraph.ops.base import Cast
from symgraph.ops.elemwise import ROWS
from symgraph.ops.views import filled_like
from symgraph.rewrites.engine import rewrite
from symgraph.rewrites.patterns import number, other_than

LARGEST_UNROLLED_POWER = 8  # each multiplication adds half an ulp


@rewrite(*ROWS.values())
def uniform_operand(out: Variable) -> Variable | None:
    """f(x, [c, c, c]) = f(x, c), if the array adds nothing to the shape. Other rules then see a number."""
    for position, y in enumerate(out.inputs):
        if isinstance(y, Constant) and y.ndim and y.data.size and _is_one_number(y.data):
            others = [x.type.shape for x in out.inputs if x is not y]
            covers = [
                any(len(shape) >= axis and length in (1, shape[-axis]) for shape in others)
                for axis, length in enumerate(y.data.shape[::-1], 1)
            ]
            if all(covers):
                number = Constant(np.array(y.data.flat[0]))
                return out.with_inputs([*out.inputs[:position], number, *out.inputs[position + 1 :]])
    return None


def _is_one_number(data: Array) -> bool:
    """By their bytes, since 0.0 equals -0.0. Most arrays differ already at their two ends."""
    first = data.flat[0].tobytes()
    return bool(first == data.flat[-1].tobytes() and first * data.size == data.tobytes())


@rewrite(ops.Switch)
def constant_choice(out: Variable) -> Variable | None:
    """switch(true, x, y) = x, and switch(false, x, y) = y, if the other adds nothing to the shape."""
    if (condition := number(out.inputs[0])) is None:
        return None
    chosen, other = out.inputs[1:] if condition else out.inputs[:0:-1]
    return (
        chosen
        if other.ndim == 0 or (chosen.type == out.type and None not in other.type.shape + out.type.shape)
        else None
    )


@rewrite(ops.Switch)
def repeated_choice(out: Variable) -> Variable | None:
    """switch(c, switch(c, x, 0), y) = switch(c, x, y), as when a gradient is masked twice."""
    match out.inputs:
        case [condition, Variable(op=ops.Switch, inputs=[inner, x, fill]), y] if inner is condition:
            return None if fill.ndim else out.with_inputs([condition, x, y])
    return None


@rewrite(ops.And, ops.Or)
def redundant_logic(out: Variable) -> Variable | None:
    """x & x = x & true = x, and x | x = x | false = x. With the other constant, x does not matter."""
    x, y = out.inputs
    if x is y:
        return x
    if out.dtype != "bool":
        return None
    neutral = out.op is ops.And
    ignored = other_than(not neutral, out)
    return other_than(neutral, out) if ignored is None else filled_like(not neutral, ignored)


@rewrite(ops.Mul)
def times_one(out: Variable) -> Variable | None:
    """x * 1 = x."""
    return other_than(1, out)


@rewrite(ops.Mul)
def times_minus_one(out: Variable) -> Variable | None:
    """x * -1 = -x."""
    x = other_than(-1, out)
    return None if x is None else -x


@rewrite(ops.Add)
def integer_plus_zero(out: Variable) -> Variable | None:
    """x + 0 = x for integers. For floats it would turn -0.0 into 0.0."""
    return None if out.dtype in FLOATS else other_than(0, out)


@rewrite(ops.Neg)
def double_negation(out: Variable) -> Variable | None:
    """-(-x) = x."""
    (x,) = out.inputs
    return x.inputs[0] if x.op is ops.Neg else None


@rewrite(ops.Add)
def add_negation(out: Variable) -> Variable | None:
    """x + (-y) = x - y."""
    match out.inputs:
        case [x, Variable(op=ops.Neg, inputs=[y])] | [Variable(op=ops.Neg, inputs=[y]), x]:
            return x - y
    return None


@rewrite(ops.Add)
def add_to_itself(out: Variable) -> Variable | None:
    """x + x = 2 x, as in the gradient of x * x. It is exact, and reads x only once."""
    x, y = out.inputs
    return x * 2 if x is y and out.dtype in FLOATS else None


@rewrite(ops.Sub)
def subtract_negation(out: Variable) -> Variable | None:
    """x - (-y) = x + y."""
    x, y = out.inputs
    return x + y.inputs[0] if y.op is ops.Neg else None


@rewrite(ops.Div)
def divide_by_power_of_two(out: Variable) -> Variable | None:
    """x / 2**k = x * 2**-k, exactly."""
    x, y = out.inputs
    divisor = number(y)
    limit = 2**14 if out.dtype == "float16" else 2**100  # the reciprocal must be a normal number
    if divisor and 1 / limit < abs(divisor) < limit and abs(math.frexp(divisor)[0]) == 0.5:
        return x * constant(1 / divisor, dtype=out.dtype)
    return None


@rewrite(ops.Pow)
def constant_power(out: Variable) -> Variable | None:
    """x ** k is a few multiplications for a small whole k, and takes a square root for a half."""
    x, y = out.inputs
    k = number(y)
    if k == 0.5:
        return ops.Sqrt(x)
    if k in (-1.5, -0.5, 1.5):  # these have the same sign and limit at -0.0 and -inf as at 0.0 and inf
        root = ops.Sqrt(ops.Switch(ops.Eq(x, -math.inf), math.inf, x + 0))
        return root * abs(x) if k > 0 else 1 / root if k == -0.5 else 1 / root / abs(x)
    if k is None or not abs(k) <= LARGEST_UNROLLED_POWER or k != int(k) or (k < 0 and x.dtype not in FLOATS):
        return None
    if k in (0, 1):
        return x if k else filled_like(1, x)
    if k < 0:
        return (1 / x) ** -int(k)
    return ops.Sqr(x ** int(k // 2)) if k % 2 == 0 else x * x ** int(k - 1)


@rewrite(ops.ZeroMul, ops.ZeroDiv)
def drop_zero_guard(out: Variable) -> Variable | None:
    """These equal the plain ops if x is a constant other than 0, or y is a finite one other than 0."""
    x, y = out.inputs
    if number(x) or (number(y) and math.isfinite(number(y) or 0)):
        return x * y if out.op is ops.ZeroMul else x / y
    return None


@rewrite(Cast)
def cast_to_own_dtype(out: Variable) -> Variable | None:
    """cast(x, x.dtype) = x."""
    return out.inputs[0] if out.inputs[0].dtype == out.dtype else None
