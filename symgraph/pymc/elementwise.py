"""Rules for scalar ops, for their elementwise forms, and for reductions.

A scalar op's rule is applied to whole tensors, which broadcast.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions import dist_math
from pytensor.scalar import basic as scalars
from pytensor.scalar import math as specials
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor import elemwise, math, special

import symgraph.tensor as T
from symgraph.graph.sizes import Dims, Operand, Sizes
from symgraph.graph.variable import COMPLEX, Constant, Variable, constant
from symgraph.ops import scalar as ops
from symgraph.ops.base import convert
from symgraph.ops.softmax import LogSoftmax, Softmax
from symgraph.ops.views import Broadcast, DimShuffle, SpecifyShape, shuffle, sizes_of
from symgraph.pymc.translation import RULES, Rule, rule_for, translate_body, translate_node, translates
from symgraph.rewrites.patterns import number
from symgraph.tensor.control import reduce, until


def _clip(x: Variable, low: Variable, high: Variable) -> Variable:
    """Its gradient at a bound goes to `x`. Distances are clipped at infinity, which needs no test."""
    return ops.Switch(x < low, low, x if number(high) == np.inf else ops.Switch(x > high, high, x))


_SAME_NAME = (
    "Add Sub Mul Mod Pow Neg Sign Ceil Floor Trunc Sqr Sqrt Exp Exp2 Expm1 Log Log2 Log10 Log1p Sin Cos Tan "
    "ArcSin ArcCos ArcTan ArcTan2 Sinh Cosh Tanh ArcSinh ArcCosh ArcTanh XOR Invert Conj"
)
_SAME_SPECIAL_NAME = (
    "Erf Erfc Erfcx Erfinv Erfcinv Gamma GammaLn Psi GammaInc GammaIncC BetaInc Owens_t J0 J1 Jv I0 I1 "
    "Ive Kve Log1mexp"
)
# These compute in the dtype of their result.
_ARITHMETIC: dict[type, Callable[..., Variable]] = {
    **{getattr(scalars, name): getattr(T, name.lower()) for name in _SAME_NAME.split()},
    **{getattr(specials, name): getattr(T, name.lower()) for name in _SAME_SPECIAL_NAME.split()},
    scalars.Identity: lambda x: x,
    scalars.TrueDiv: ops.Div,
    scalars.IntDiv: ops.FloorDiv,
    scalars.Reciprocal: T.inv,
    scalars.Maximum: T.largest,
    scalars.Minimum: T.smallest,
    scalars.AND: lambda *xs: functools.reduce(ops.And, xs),
    scalars.OR: lambda *xs: functools.reduce(ops.Or, xs),
    scalars.RoundHalfToEven: T.round,
    scalars.RoundHalfAwayFromZero: lambda x: T.round(x, "half_away_from_zero"),
    scalars.Clip: _clip,
    specials.Sigmoid: ops.Sigmoid,
    specials.Softplus: ops.Softplus,
    specials.TriGamma: ops.Trigamma,
    specials.PolyGamma: ops.Polygamma,
    dist_math.I0e: T.i0e,
    dist_math.I1e: T.i1e,
    special.XLogY: lambda x, y: ops.ZeroMul(x, ops.Log(y)),
    special.XLog1PY: lambda x, y: ops.ZeroMul(x, ops.Log1p(y)),
    special.LogAddExp: lambda *xs: functools.reduce(T.logaddexp, xs),
}
# These compute in the common dtype of their operands.
_ON_OPERANDS: dict[type, Callable[..., Variable]] = {
    scalars.LT: T.lt,
    scalars.LE: T.le,
    scalars.GT: T.gt,
    scalars.GE: T.ge,
    scalars.EQ: T.eq,
    scalars.NEQ: T.neq,
    scalars.IsNan: ops.IsNan,
    scalars.IsInf: ops.IsInf,
    scalars.Abs: ops.Abs,
    scalars.Real: T.real,
    scalars.Imag: T.imag,
    scalars.Complex: T.complex,
}


def _in_result_dtype(function: Callable[..., Variable]) -> Rule:
    def rule(node: Any, *inputs: Variable) -> Variable:
        return function(*(convert(x, node.outputs[0].type.dtype) for x in inputs))

    return rule


def _in_common_dtype(function: Callable[..., Variable]) -> Rule:
    def rule(node: Any, *inputs: Variable) -> Variable:
        dtype = np.result_type(*(x.dtype for x in inputs)).name
        return function(*(convert(x, dtype) for x in inputs))

    return rule


RULES.update({kind: _in_result_dtype(function) for kind, function in _ARITHMETIC.items()})
RULES.update({kind: _in_common_dtype(function) for kind, function in _ON_OPERANDS.items()})


@translates(scalars.Cast)
def _cast(node: Any, x: Variable) -> Variable:
    dtype = node.outputs[0].type.dtype
    return convert(x.real if x.dtype in COMPLEX and dtype not in (*COMPLEX, "bool") else x, dtype)


@translates(scalars.Switch)
def _switch(node: Any, condition: Variable, *choices: Variable) -> Variable:
    return ops.Switch(condition, *(convert(x, node.outputs[0].type.dtype) for x in choices))


@translates(scalars.Second)
def _second(node: Any, like: Variable, value: Variable) -> Variable:
    return _spread(value, [like, value])


@translates(scalars.Composite)
def _composite(node: Any, *inputs: Variable) -> list[Variable]:
    return [_spread(y, inputs) for y in translate_body(node.op.fgraph, inputs)]


@translates(ScalarLoop)
def _scalar_loop(node: Any, steps: Variable, *inputs: Variable) -> list[Variable]:
    """All the elements step together, and each keeps its state once it has finished."""
    op, everything = node.op, [steps, *inputs]
    count = len(node.outputs) - op.is_while

    def step(number: Variable, is_done: Variable, *state: Variable) -> Any:
        results = translate_body(op.fgraph, [*state, *inputs[count:]])
        is_active = ~is_done & (number < steps)
        following = [ops.Switch(is_active, new, old) for new, old in zip(results, state, strict=False)]
        is_done = is_done | (is_active & convert(results[-1], "bool") if op.is_while else False)
        return [is_done, *following], until(T.all(is_done))

    first = [_spread(x, everything) for x in (constant(False), *inputs[:count])]
    (is_done, *last), _ = reduce(step, T.arange(T.max(steps)), first)
    return [*last, is_done] if op.is_while else last


def _spread(value: Variable, operands: Sequence[Variable]) -> Variable:
    """`value`, in the shape to which these broadcast."""
    shaped = [convert(x, "bool") for x in operands if x.ndim]
    if all(x is value for x in operands if x.ndim):
        return value
    return Broadcast()(value, *sizes_of(functools.reduce(ops.Or, shaped)))


def _without_padding(x: Variable) -> Variable:
    """PyTensor gives all operands one rank. Without those axes, a rewrite can see that one is a number."""
    if isinstance(x, Constant) and x.data.size == 1:
        return Constant(x.data.reshape(())) if x.ndim else x
    if isinstance(x.op, DimShuffle):
        rank = x.inputs[0].ndim
        if x.op.order == ("x",) * (x.ndim - rank) + tuple(range(rank)):
            return x.inputs[0]
    return x


class RequireLengths(SpecifyShape):
    """It words its error as PyTensor does."""

    # There an axis broadcasts only if its type says so. Its gradients would be wrong otherwise.
    problem: str = "Runtime broadcasting not allowed: an axis of {0} has the wrong length"

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        shape = list(inputs[0].shape)
        for axis, size in zip(self.axes, inputs[1:], strict=True):
            shape[axis] = sizes.same(shape[axis], size.value, self.problem)
        return tuple(shape)


def with_equal_lengths(node: Any, inputs: Sequence[Variable], rank: int) -> list[Variable]:
    """The inputs, checked to agree along the first `rank` axes, except where a type has a 1."""
    checked = list(inputs)
    for axis in range(rank):
        long = [k for k, x in enumerate(node.inputs) if x.type.shape[axis] != 1]
        long.sort(key=lambda k: inputs[k].type.shape[axis] is None)  # a known length goes first
        for k in long[1:]:
            first, length = inputs[long[0]], inputs[k].type.shape[axis]
            if inputs[k] is not first and (length is None or length != first.type.shape[axis]):
                checked[k] = RequireLengths((axis,))(checked[k], sizes_of(first)[axis])
    return checked


@translates(elemwise.Elemwise)
def _elemwise(node: Any, *inputs: Variable) -> list[Variable] | None:
    op, rank = node.op.scalar_op, node.outputs[0].type.ndim
    if not _is_native(op):
        return None
    operands = [_without_padding(x) for x in with_equal_lengths(node, inputs, rank)]
    on_scalars = op.make_node(*(ps.get_scalar_type(x.type.dtype)() for x in node.inputs))
    return [
        shuffle(y, ["x"] * (rank - y.ndim) + [*range(y.ndim)]) for y in translate_node(on_scalars, operands)
    ]


def _is_native(op: Any) -> bool:
    inner = op.fgraph.toposort() if isinstance(op, scalars.ScalarInnerGraphOp) else ()
    return rule_for(op) is not None and all(_is_native(node.op) for node in inner)


def _product_of_nonzeros(x: Variable, axes: Sequence[int]) -> Variable:
    return ops.Switch(T.any(x, axes), T.prod(ops.Switch(T.eq(x, 0), 1, x), axes, x.dtype), 0)


_REDUCTIONS: dict[type, Callable[..., Variable]] = {
    scalars.Add: lambda x, axes: T.sum(x, axes, x.dtype),
    scalars.Mul: lambda x, axes: T.prod(x, axes, x.dtype),
    scalars.Maximum: T.max,
    scalars.Minimum: T.min,
    scalars.AND: T.all,
    scalars.OR: T.any,
    math.MulWithoutZeros: _product_of_nonzeros,
}


def _axes(axis: Any, x: Variable) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(a % x.ndim for a in axis))


@translates(elemwise.CAReduce, math.NonZeroDimsCAReduce)
def _reduction(node: Any, x: Variable) -> Variable | None:
    op, axes = node.op, _axes(node.op.axis, x)
    function, x = _REDUCTIONS.get(type(op.scalar_op)), convert(x, node.outputs[0].type.dtype)
    if function is None or (function in (T.all, T.any) and x.dtype != "bool"):
        return None
    may_be_empty = [axis in axes and not length for axis, length in enumerate(x.type.shape)]
    if getattr(op, "initial", False) and any(may_be_empty):  # a maximum of nothing is then -inf
        x = T.pad(x, [(0, int(flag)) for flag in may_be_empty], constant_values=op.initial_value(x.dtype))
    return function(x, axes) if axes else x


@translates(math.Argmax)
def _argmax(node: Any, x: Variable) -> Variable:
    return T.argmax(x, _axes(node.op.axis, x))


@translates(special.Softmax, special.LogSoftmax)
def _softmax(node: Any, x: Variable) -> Variable:
    kind = Softmax if isinstance(node.op, special.Softmax) else LogSoftmax
    return kind(_axes(node.op.axis, x))(convert(x, node.outputs[0].type.dtype))


@translates(special.LogSumExp)
def _logsumexp(node: Any, x: Variable) -> Variable:
    return T.logsumexp(convert(x, node.outputs[0].type.dtype), _axes(node.op.axis, x))
