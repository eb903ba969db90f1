"""The table of scalar ops: what an `Expr` may apply to its arguments.

The scheduler reads a row's cost and the verifier its types. A back end implements some rows itself, and
`passes.legalize` replaces each of the others by its decomposition.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from symgraph_codegen.dtypes import BOOL, FLOAT32, FLOAT64, UINT16, UINT32, UINT64, DType
from symgraph_codegen.ir import approximations, float16, incomplete, special
from symgraph_codegen.ir.expr import COMPARISONS, Expr, const, equal, make, select
from symgraph_codegen.ir.subroutines import outlined


class ScalarOp(NamedTuple):
    """The operands have one dtype, apart from the condition of a select."""

    arity: int
    cost: int = 1  # roughly, in simple vector instructions
    decompose: Callable[..., Expr] | None = None  # the same value from simpler rows
    c_function: str | None = None  # its name in <math.h>, for doubles
    result: DType | None = None  # None: the dtype of the operands
    in_scipy: bool = False  # a routine on two doubles, which `runtime.scipy_special` finds by the opcode


CONVERSIONS = ("cast", "bitcast", "cast_in_range")  # these have whichever result dtype their `Expr` has


def apply(op: str, *args: Expr) -> Expr:
    """The row `op` applied to `args`, with the result dtype that the row gives."""
    return make(op, SCALAR_OPS[op].result or args[-1].dtype, args)


def is_well_typed(expr: Expr) -> bool:
    """Whether the number of arguments and the dtypes fit the row. Loads, constants and calls have no row."""
    row = SCALAR_OPS.get(expr.op)
    if row is None:
        return not expr.args or expr.op in ("load", "read", "call", "subroutine", "tuple")
    if len(expr.args) != row.arity:
        return False
    first, *others = (x.dtype for x in (expr.args[1:] if expr.op == "select" else expr.args))
    return expr.op in CONVERSIONS or (set(others) <= {first} and expr.dtype == (row.result or first))


def decomposed(expr: Expr) -> Expr:
    """`expr` in terms of simpler rows, applied to the same arguments."""
    if expr.op == "cast" and expr.args[0].is_float and expr.dtype.is_integer:
        return _saturating_cast(expr.args[0], expr.dtype)
    decompose = SCALAR_OPS[expr.op].decompose
    if decompose is None:
        raise NotImplementedError(f"this back end cannot compute {expr.op} of {expr.args[-1].dtype}")
    return decompose(*expr.args)


def _saturating_cast(x: Expr, dtype: DType) -> Expr:
    """The nearest integer that the type has, and 0 for NaN."""
    low, high = dtype.lowest, dtype.highest
    inside = make("cast_in_range", dtype, (select((x > low) & (x < high), x, 0),))
    return select(x <= low, const(low, dtype), select(x >= high, const(high, dtype), inside))


def _round_away(x: Expr) -> Expr:
    whole = x.apply("trunc")
    return select(equal(abs(x - whole), 0.5), whole + x.like(1).apply("copysign", x), x.apply("rint"))


def _divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """NumPy's floor division and remainder."""
    return _float_divmod(x, y) if x.is_float else _integer_divmod(x, y)


def _integer_divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    # Division traps on 0 and on MIN / -1, so divide by 1 there.
    by_zero, negates = equal(y, 0), equal(y, -1) if x.dtype.is_signed else const(False, BOOL)
    safe = select(by_zero | negates, y.like(1), y)
    quotient = x.apply("quotient", safe)
    remainder = x - quotient * safe
    rounds_down = remainder.apply("ne", 0) & ((remainder ^ safe) < 0)
    quotient = select(negates, -x, select(rounds_down, quotient - 1, quotient))
    return select(by_zero, x.like(0), quotient), select(rounds_down, remainder + safe, remainder)


def _float_divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    remainder = x.apply("fmod", y)
    rounds_down = ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))
    quotient = ((x - remainder) / y - rounds_down.cast(x.dtype)).apply("rint").apply("copysign", x / y)
    remainder = select(rounds_down, remainder + y, remainder).apply("copysign", y)
    return select(equal(y, 0), x / y, quotient), remainder


def _power(x: Expr, y: Expr) -> Expr:
    if x.is_float:
        return approximations.power(x, y)
    result, square = x.like(1), x
    for bit in range(y.source.bit_length() if y.op == "const" else x.dtype.bits):
        result, square = select(((y >> bit) & 1).cast(BOOL), result * square, result), square * square
    return result


def _likely_square(x: Expr, y: Expr) -> Expr:
    """x**y, which skips the general power where y is 2, or is 1 as in the derivative of a square."""
    is_general, simple = y.apply("ne", 1) & y.apply("ne", 2), select(equal(y, 1), x, x * x)
    return outlined(_general_power, x, y, when=is_general, otherwise=simple)


def _general_power(x: Expr, y: Expr) -> Expr:
    return x.apply("pow", y)


def _shift(x: Expr, y: Expr, op: str) -> Expr:
    """As in NumPy, a shift by the width or more moves every bit out."""
    last = x.dtype.bits - 1
    all_out = x >> last if op == "shr" and x.dtype.is_signed else x.like(0)
    return select((y >= 0) & (y <= last), x.apply(op, y & last), all_out)


def _sigmoid(x: Expr) -> Expr:
    decay = (-abs(x)).apply("exp")
    return select(x < 0, decay, 1) / (decay + 1)


def _softplus(x: Expr) -> Expr:
    return x.apply("maximum", 0) + approximations.log1p_of_fraction((-abs(x)).apply("exp"))


def _log1mexp(x: Expr) -> Expr:
    return select(x < -math.log(2), (-x.apply("exp")).apply("log1p"), (-x.apply("expm1")).apply("log"))


def _in_float64(function: Callable[..., Expr], **options: object) -> Callable[..., Expr]:
    """A decomposition that computes float32 in float64, and rounds once."""
    return lambda *args: function(*(x.cast(FLOAT64) for x in args), **options).cast(args[0].dtype)


def _power_log(x: Expr, y: Expr, order: Expr) -> Expr:
    log = x.apply("log")
    factor = log if order.op == "const" and order.source == 1 else log.apply("pow", order)
    return select(x < 0, x.like(math.nan), x.apply("pow", y).apply("zeromul", factor))


def _threefry(key: Expr, counter: Expr) -> Expr:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011). Each uint64 holds two words, the first one low."""
    (k0, k1), (x0, x1) = ((v.cast(UINT32), (v >> 32).cast(UINT32)) for v in (key, counter))
    keys = [k0, k1, k0 ^ k1 ^ 0x1BD11BDA]
    x0, x1 = x0 + k0, x1 + k1
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = ((x1 << bits) | (x1 >> 32 - bits)) ^ x0
        x0, x1 = x0 + keys[block % 3], x1 + (keys[(block + 1) % 3] + block)
    return x0.cast(UINT64) | (x1.cast(UINT64) << 32)


SCIPY_PREFIX = "scipy_special_"  # starts the opcode, and so the symbol, of a routine in SciPy
_FROM_SCIPY = {name: f"{SCIPY_PREFIX}{name}" for name in ("jv", "iv", "ive", "kve", "owens_t")}
SCALAR_OPS: dict[str, ScalarOp] = {
    # Every back end implements these. Between two bools, add is "or" and mul is "and".
    **dict.fromkeys(CONVERSIONS, ScalarOp(1)),  # cast_in_range: a float to an integer type that holds it
    **dict.fromkeys(COMPARISONS, ScalarOp(2, result=BOOL)),
    **dict.fromkeys(["neg", "abs", "invert"], ScalarOp(1)),
    **dict.fromkeys(["add", "sub", "mul", "and", "or", "xor"], ScalarOp(2)),
    **dict.fromkeys(["maximum", "minimum"], ScalarOp(2)),  # NaN wins, as in NumPy
    **dict.fromkeys(["shl", "shr"], ScalarOp(2)),  # undefined for a shift by the width or more
    "div": ScalarOp(2, 5),  # of floats
    "quotient": ScalarOp(2, 25),  # of integers, rounded down or towards 0; may trap on 0 and on MIN / -1
    "select": ScalarOp(3),
    "fma": ScalarOp(3),  # rounds once if the machine can, and otherwise twice
    # Arithmetic with NumPy's special cases.
    "sign": ScalarOp(1, 1, lambda x: select(x > 0, x.like(1), select(x < 0, x.like(-1), abs(x)))),
    "isnan": ScalarOp(1, 1, lambda x: x.apply("ne", x), result=BOOL),
    "isinf": ScalarOp(1, 1, lambda x: equal(abs(x), math.inf) if x.is_float else const(0, BOOL), result=BOOL),
    "roundaway": ScalarOp(1, 1, _round_away),
    "floordiv": ScalarOp(2, 40, lambda x, y: _divmod(x, y)[0]),
    "mod": ScalarOp(2, 40, lambda x, y: _divmod(x, y)[1]),
    "pow": ScalarOp(2, 100, _power, "pow"),
    "likely_square": ScalarOp(2, 100, _likely_square),
    "powlog": ScalarOp(3, 120, _power_log),
    "leftshift": ScalarOp(2, 1, lambda x, y: _shift(x, y, "shl")),
    "rightshift": ScalarOp(2, 1, lambda x, y: _shift(x, y, "shr")),
    "zeromul": ScalarOp(2, 1, lambda x, y: select(equal(x, 0), x, x * y)),
    "zerodiv": ScalarOp(2, 6, lambda x, y: select(equal(x, 0), x, x / y)),
    "threefry": ScalarOp(2, 80, _threefry),
    # Functions that we can compute ourselves.
    "exp": ScalarOp(1, 16, approximations.exp, "exp"),
    "exp2": ScalarOp(1, 16, approximations.exp2, "exp2"),
    "expm1": ScalarOp(1, 16, approximations.expm1, "expm1"),
    "log": ScalarOp(1, 16, approximations.log, "log"),
    "log2": ScalarOp(1, 16, approximations.log2, "log2"),
    "log1p": ScalarOp(1, 30, approximations.log1p, "log1p"),
    "tanh": ScalarOp(1, 30, approximations.tanh, "tanh"),
    "sin": ScalarOp(1, 30, approximations.sin, "sin"),
    "cos": ScalarOp(1, 30, approximations.cos, "cos"),
    "erf": ScalarOp(1, 30, approximations.erf, "erf"),
    "sigmoid": ScalarOp(1, 16, _sigmoid),
    "softplus": ScalarOp(1, 30, _softplus),
    "log1mexp": ScalarOp(1, 30, _log1mexp),
    "log10": ScalarOp(1, 40, approximations.log10, "log10"),
    "tan": ScalarOp(1, 35, approximations.tan, "tan"),
    "sinh": ScalarOp(1, 30, approximations.sinh, "sinh"),
    "cosh": ScalarOp(1, 30, approximations.cosh, "cosh"),
    "arcsin": ScalarOp(1, 30, approximations.arcsin, "asin"),
    "arccos": ScalarOp(1, 30, approximations.arccos, "acos"),
    "arctan": ScalarOp(1, 30, approximations.arctan, "atan"),
    "arctan2": ScalarOp(2, 40, approximations.arctan2, "atan2"),
    "arcsinh": ScalarOp(1, 50, approximations.arcsinh, "asinh"),
    "arccosh": ScalarOp(1, 45, approximations.arccosh, "acosh"),
    "arctanh": ScalarOp(1, 40, approximations.arctanh, "atanh"),
    # Special functions.
    "erfc": ScalarOp(1, 60, special.erfc, "erfc"),
    "erfcx": ScalarOp(1, 60, special.erfcx),
    "erfinv": ScalarOp(1, 50, special.erfinv),
    "erfcinv": ScalarOp(1, 50, special.erfcinv),
    "ndtr": ScalarOp(1, 60, special.ndtr),
    "log_ndtr": ScalarOp(1, 85, special.log_ndtr),
    "ndtri": ScalarOp(1, 50, special.ndtri),
    "logit": ScalarOp(1, 45, special.logit),
    "gamma": ScalarOp(1, 200, _in_float64(special.gamma)),
    "gammaln": ScalarOp(1, 60, special.gammaln),
    "digamma": ScalarOp(1, 60, special.digamma),
    "trigamma": ScalarOp(1, 40, special.trigamma),
    "polygamma": ScalarOp(2, 1000, _in_float64(special.polygamma)),
    "betaln": ScalarOp(2, 250, _in_float64(special.betaln)),
    **{f"i{n}": ScalarOp(1, 75, partial(special.bessel_i, n, is_scaled=False)) for n in (0, 1)},
    **{f"i{n}e": ScalarOp(1, 75, partial(special.bessel_i, n, is_scaled=True)) for n in (0, 1)},
    **{f"j{n}": ScalarOp(1, 120, _in_float64(partial(special.bessel_j, n))) for n in (0, 1)},
    "gamma_density": ScalarOp(2, 200, _in_float64(incomplete.gamma_density)),
    "gammainc": ScalarOp(2, 1000, _in_float64(incomplete.gammainc)),
    "gammaincc": ScalarOp(2, 1000, _in_float64(incomplete.gammainc, is_upper=True)),
    "gammainc_da": ScalarOp(2, 1000, _in_float64(incomplete.gammainc, order=1)),
    "gammainc_daa": ScalarOp(2, 8000, _in_float64(incomplete.gammainc, order=2)),
    "beta_density": ScalarOp(3, 500, _in_float64(incomplete.beta_density)),
    "betainc": ScalarOp(3, 1500, _in_float64(incomplete.betainc)),
    **{
        f"betainc_d{shapes}": ScalarOp(3, 8000, _in_float64(incomplete.betainc, shapes=shapes))
        for shapes in ("a", "b", "aa", "ab", "bb")
    },
    # Special functions that SciPy computes, an element at a time. A GPU has none of them.
    **{name: ScalarOp(2, 4000, _in_float64(partial(apply, symbol))) for name, symbol in _FROM_SCIPY.items()},
    **dict.fromkeys(_FROM_SCIPY.values(), ScalarOp(2, in_scipy=True)),
    # The conversions that legalisation puts around each op on float16.
    "half_to_float": ScalarOp(1, 1, float16.half_to_float, result=FLOAT32),
    "float_to_half": ScalarOp(1, 1, float16.float_to_half, result=UINT16),
    "round_to_odd": ScalarOp(1, 5, float16.round_to_odd, result=FLOAT32),
    # Steps of the approximations.
    "ldexp": ScalarOp(2, 1, approximations.ldexp),
    "product_error": ScalarOp(2, 1, approximations.product_error),
    # far_sin(x, near) is `near`, or the C library's sin(x) where |x| is above MAX_REDUCED_ANGLE.
    **dict.fromkeys(["far_sin", "far_cos", "far_tan"], ScalarOp(2)),
    # Functions that only the processor or the C library computes. numba finds them in NumPy by their opcodes.
    **{name: ScalarOp(1, c_function=name) for name in ("floor", "ceil", "trunc", "rint")},
    "sqrt": ScalarOp(1, 8, c_function="sqrt"),
    "copysign": ScalarOp(2, c_function="copysign"),
    "fmod": ScalarOp(2, 30, c_function="fmod"),
}
