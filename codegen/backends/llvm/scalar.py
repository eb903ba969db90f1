"""The scalar ops that this back end has natively: LLVM's instructions and intrinsics, and the C library."""

from collections.abc import Callable

from symgraph_codegen.backends.llvm.builder import Builder, Value, constant, type_of
from symgraph_codegen.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, UINT16, DType
from symgraph_codegen.ir.approximations import MAX_REDUCED_ANGLE
from symgraph_codegen.ir.expr import COMPARISONS, Expr
from symgraph_codegen.ir.scalar_ops import CONVERSIONS, SCALAR_OPS
from symgraph_codegen.target import Target

Emit = Callable[..., Value]  # takes the builder, then the operands


def is_native(target: Target, expr: Expr) -> bool:
    if expr.op == "product_error":
        return target.has("fma") or not target.is_x86
    if expr.op == "ldexp":
        return target.has("avx512vl")
    if expr.op in ("half_to_float", "float_to_half"):
        return target.has("f16c") or target.triple.startswith(("aarch64", "arm64"))
    return expr.op in INSTRUCTIONS or expr.op in CONVERSIONS


def _sign(x: Value) -> str:
    """The letter by which LLVM tells a signed operation from an unsigned one."""
    return "s" if x.is_signed else "u"


def _by_kind(floating: str, signed: str, unsigned: str | None = None, boolean: str | None = None) -> Emit:
    def emit(b: Builder, x: Value, y: Value) -> Value:
        integer = signed if x.is_signed else unsigned or signed
        return b.op(floating if x.is_float else boolean if boolean and x.dtype == BOOL else integer, x, y)

    return emit


def _comparison(name: str) -> Emit:
    def emit(b: Builder, x: Value, y: Value) -> Value:
        if x.is_float:
            return b.compare(x, "une" if name == "ne" else f"o{name}", y)
        return b.compare(x, name if name in ("eq", "ne") else _sign(x) + name, y)

    return emit


def _extreme(name: str, order: str) -> Emit:
    """The first select is x86's max or min, which keeps a NaN in `x`. The second keeps one in `y`."""

    def emit(b: Builder, x: Value, y: Value) -> Value:
        if not x.is_float:
            return b.intrinsic(_sign(x) + name, x, y)
        result = b.select(b.compare(y, order, x), y, x)
        return b.select(b.compare(y, "uno", y), y, result)

    return emit


def _intrinsic(name: str) -> Emit:
    """An intrinsic on floats. The roundings among them leave an integer as it is."""
    return lambda b, *operands: b.intrinsic(name, *operands) if operands[0].is_float else operands[0]


def _library(name: str, *flags: Value) -> Emit:
    """Call a C function for each lane, with `flags` after the operands."""

    def emit(b: Builder, *operands: Value) -> Value:
        first = operands[0]
        function = f"{name}f" if first.dtype == FLOAT32 else name
        if first.lanes == 1:
            return b.call(function, first.dtype, *operands, *flags)
        with b.loop(0, first.lanes, carried=[first]) as lane:
            scalars = [b.emit(f"extractelement {x}, {lane.counter}", x.dtype) for x in operands]
            result = b.call(function, first.dtype, *scalars, *flags)
            inserted = f"insertelement {lane.carried[0]}, {result}, {lane.counter}"
            lane.carried = [b.emit(inserted, first.dtype, first.lanes)]
        return lane.carried[0]

    return emit


def _far_angle(name: str) -> Emit:
    """Call the C library only if some lane needs it."""

    def emit(b: Builder, x: Value, near: Value) -> Value:
        is_far = b.compare(b.intrinsic("fabs", x), "ogt", MAX_REDUCED_ANGLE)
        with b.loop(0, b.convert("zext", b.any(is_far), INT64), carried=[near]) as at_most_once:
            at_most_once.carried = [b.select(is_far, _library(name)(b, x), near)]
        return at_most_once.carried[0]

    return emit


def _ldexp(b: Builder, x: Value, exponent: Value) -> Value:
    """AVX-512's scalef, which takes vectors of 128, 256 or 512 bits."""
    lanes, bits = x.lanes, x.lanes * x.dtype.bits
    if bits > 512:
        halves = (range(lanes // 2), range(lanes // 2, lanes))
        low, high = (_ldexp(b, b.shuffle(x, x, half), b.shuffle(exponent, exponent, half)) for half in halves)
        return b.shuffle(low, high, range(lanes))
    if bits < 128:
        doubled = (b.splat(v, 2) if lanes == 1 else b.shuffle(v, v, range(2 * lanes)) for v in (x, exponent))
        result = _ldexp(b, *doubled)
        return b.shuffle(result, result, range(lanes))
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype == FLOAT32 else 'pd'}.{bits}"
    every_lane = constant(-1, INT16 if lanes == 16 else INT8)
    current_rounding = [constant(4, INT32)] if bits == 512 else []
    return b.call(name, x.dtype, x, exponent, x, every_lane, *current_rounding, lanes=lanes)


def cast(b: Builder, x: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return b.compare(x, "une" if x.is_float else "ne", 0)
    if type_of(dtype) == type_of(x.dtype):
        return x._replace(dtype=dtype)
    grows = dtype.bits > x.dtype.bits
    if dtype.is_float:
        return b.convert(("fpext" if grows else "fptrunc") if x.is_float else f"{_sign(x)}itofp", x, dtype)
    if x.is_float:
        # Saturate with selects, since LLVM scalarises its own intrinsic for that.
        low, high = int(dtype.lowest), int(dtype.highest)
        inside = b.convert("fptosi" if dtype.is_signed else "fptoui", x, dtype)
        value = b.select(b.compare(x, "ole", low), low, b.select(b.compare(x, "oge", high), high, inside))
        return b.select(b.compare(x, "uno", x), 0, value)
    return b.convert(("sext" if x.is_signed else "zext") if grows else "trunc", x, dtype)


def _div(b: Builder, x: Value, y: Value) -> Value:
    """The fence emits no instruction, and hides a vector's quotient from LLVM's analysis of lanes.

    That takes a lane for zero if both operands are zero there, as they are past the end of an array. It would
    then drop the mask that keeps this NaN out of a sum.
    """
    quotient = b.op("fdiv", x, y)
    return b.intrinsic("arithmetic.fence", quotient) if quotient.lanes > 1 else quotient


def _neg(b: Builder, x: Value) -> Value:
    return b.emit(f"fneg {x}", x.dtype, x.lanes) if x.is_float else b.sub(0, x)


def _abs(b: Builder, x: Value) -> Value:
    if x.is_float:
        return b.intrinsic("fabs", x)
    return b.select(b.compare(x, "slt", 0), b.sub(0, x), x) if x.is_signed else x


INSTRUCTIONS: dict[str, Emit] = {
    # A decomposition vectorises and a C function does not, so the C library serves only rows without one.
    **{
        name: _library(op.c_function) for name, op in SCALAR_OPS.items() if op.c_function and not op.decompose
    },
    **{name: _library(name, constant(0, INT32)) for name, op in SCALAR_OPS.items() if op.in_scipy},
    "add": _by_kind("fadd", "add", boolean="or"),
    "sub": _by_kind("fsub", "sub"),
    "mul": _by_kind("fmul", "mul", boolean="and"),
    "div": _div,
    "quotient": _by_kind("", "sdiv", "udiv"),
    "and": _by_kind("", "and"),
    "or": _by_kind("", "or"),
    "xor": _by_kind("", "xor"),
    "shl": _by_kind("", "shl"),
    "shr": _by_kind("", "ashr", "lshr"),
    "invert": lambda b, x: b.op("xor", x, -1),
    "neg": _neg,
    "abs": _abs,
    "maximum": _extreme("max", "ogt"),
    "minimum": _extreme("min", "olt"),
    "select": lambda b, condition, x, y: b.select(condition, x, y),
    "fma": _intrinsic("fmuladd"),
    "product_error": lambda b, x, y: b.intrinsic("fma", x, y, _neg(b, b.op("fmul", x, y))),
    "roundaway": _intrinsic("round"),
    "ldexp": _ldexp,
    "half_to_float": lambda b, x: b.convert("fpext", b.convert("bitcast", x, FLOAT16), FLOAT32),
    "float_to_half": lambda b, x: b.convert("bitcast", b.convert("fptrunc", x, FLOAT16), UINT16),
    "far_sin": _far_angle("sin"),
    "far_cos": _far_angle("cos"),
    "far_tan": _far_angle("tan"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{name: _comparison(name) for name in COMPARISONS},
}


def across_lanes(b: Builder, combine: str, x: Value) -> Value:
    """Combine a vector's lanes pairwise, in an order that is the same on every run."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = INSTRUCTIONS[combine](b, b.shuffle(x, x, range(half)), b.shuffle(x, x, range(half, x.lanes)))
    return x
