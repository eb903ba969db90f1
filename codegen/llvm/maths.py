"""exp, log, tanh and the other scalar ops that expand into simpler ones, so that they vectorise.

The floating-point functions are within 4 ulp. `scripts/fit_polynomials.py` fits their coefficients.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from codegen.ir.expr import ITEMSIZE, Expr, const, fma, make, select
from codegen.llvm.coefficients import COEFFICIENTS


class _Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    ln2_high: float  # short enough that its product with any exponent is exact
    ln2_low: float


_FORMATS = {
    "float32": _Format("int32", 23, 127, 0.693359375, -2.1219444005469057e-4),
    "float64": _Format("int64", 52, 1023, 0.6931471803691238, 1.9082149292705877e-10),
}
LN2 = math.log(2)
# All but the last have 32 bits.
_PI_PIECES = (3.1415926534682512, 1.21542009963449e-10, 1.6667485834500445e-19, 2.5413117520279757e-29)


def _bits(x: Expr) -> Expr:
    return make("bitcast", _FORMATS[x.dtype].integer, (x,))


def _from_bits(bits: Expr, dtype: str) -> Expr:
    return make("bitcast", dtype, (bits,))


def _equal(x: Expr, y: Expr | float) -> Expr:
    return x.apply("eq", y)


def _at_least(x: Expr, low: float) -> Expr:
    return select(x.like(low) > x, x.like(low), x)


def _at_most(x: Expr, high: float) -> Expr:
    return select(x.like(high) < x, x.like(high), x)


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def _rounder(dtype: str) -> float:
    """Adding this leaves no room for a fraction, so it rounds to an integer, found in the low bits."""
    return 1.5 * float(2 ** _FORMATS[dtype].mantissa)


def ldexp(x: Expr, n: Expr) -> Expr:
    """x * 2**n for an integral float n, in two steps so that overflow and underflow round once."""
    form = _FORMATS[x.dtype]
    exponent = _bits(n + _rounder(x.dtype)) - _bits(x.like(_rounder(x.dtype)))
    half = exponent >> 1
    first, second = (
        _from_bits((part + form.bias) << form.mantissa, x.dtype) for part in (half, exponent - half)
    )
    return x * first * second


def _exponent_range(x: Expr, unit: float) -> Expr:
    """`x` clamped just outside the range in which 2**(x / unit) is finite and not zero."""
    form = _FORMATS[x.dtype]
    return _at_most(_at_least(x, -(form.bias + form.mantissa + 2) * unit), (form.bias + 2) * unit)


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """n and r such that x = n ln 2 + r and |r| <= ln 2 / 2."""
    form = _FORMATS[x.dtype]
    n = fma(x, 1 / LN2, _rounder(x.dtype)) - _rounder(x.dtype)
    return n, fma(n, -form.ln2_low, fma(n, -form.ln2_high, x))


def _exp_near_zero(r: Expr) -> Expr:
    return _horner(r, [*COEFFICIENTS["exp", r.dtype], 1, 1])


def _expm1_near_zero(r: Expr) -> Expr:
    return fma(r * r, _horner(r, COEFFICIENTS["expm1", r.dtype]), r)


def exp(x: Expr) -> Expr:
    n, r = _reduced(_exponent_range(x, LN2))
    return _exp_near_zero(r).apply("ldexp", n)


def exp2(x: Expr) -> Expr:
    x = _exponent_range(x, 1)
    n = x + _rounder(x.dtype) - _rounder(x.dtype)
    return _exp_near_zero((x - n) * LN2).apply("ldexp", n)


def expm1(x: Expr) -> Expr:
    n, r = _reduced(_at_least(_exponent_range(x, LN2), -50))
    half, small = x.like(0.5).apply("ldexp", _at_most(n, _FORMATS[x.dtype].bias + 1)), _expm1_near_zero(r)
    large = fma(half, small, half - 0.5) * select(n > _FORMATS[x.dtype].bias + 1, x.like(math.inf), 2)
    return select(_equal(n, 0), small.apply("copysign", x), large)


def tanh(x: Expr) -> Expr:
    n, r = _reduced(_at_most(abs(x) * 2, 50))
    power = x.like(1).apply("ldexp", n)
    rise = fma(power, _expm1_near_zero(r), power - 1)
    return (rise / (rise + 2)).apply("copysign", x)


def sigmoid(x: Expr) -> Expr:
    decay = exp(-abs(x))
    return select(x < 0, decay, 1) / (decay + 1)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """n and log(m), where x = m * 2**n and m is within a factor of sqrt(2) of 1."""
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = _bits(select(subnormal, x * 2.0**form.mantissa, x))
    exponent = (bits - _bits(x.like(math.sqrt(0.5)))) >> form.mantissa
    f = _from_bits(bits - (exponent << form.mantissa), x.dtype) - 1
    n = exponent.cast("int32").cast(x.dtype)
    coefficients = COEFFICIENTS["log", x.dtype]
    if x.dtype == "float32":
        fraction = fma(f * f, _horner(f, coefficients), f)
    else:
        # A division shortens the series: log(1 + f) = 2 atanh(s), with s = f / (2 + f).
        s = f / (f + 2)
        fraction = fma(-s, fma(-(s * s), _horner(s * s, coefficients), f), f)
    return select(subnormal, n - form.mantissa, n), fraction


def _with_log_edges(x: Expr, result: Expr) -> Expr:
    edge = select(_equal(x, 0), x.like(-math.inf), math.nan)
    return select(x > 0, select(x < math.inf, result, x), edge)


def log(x: Expr) -> Expr:
    n, fraction = _log_parts(x)
    return _with_log_edges(x, fma(n, LN2, fraction))


def log2(x: Expr) -> Expr:
    n, fraction = _log_parts(x)
    return _with_log_edges(x, fma(fraction, 1 / LN2, n))


def log1p(x: Expr) -> Expr:
    u = x + 1
    n, fraction = _log_parts(u)
    lost = (x - (u - 1)) / u  # what rounding 1 + x cost
    return select(_equal(u, 1), x, _with_log_edges(u, fma(n, LN2, fraction + lost)))


def _sine(x: Expr, is_cosine: bool) -> Expr:
    """x = n pi + r with |r| <= pi / 2. The pieces of pi have exact products with n up to `FAST_ANGLE`."""
    wide, shift = x.cast("float64"), 0.5 * is_cosine
    rounded = fma(wide, 1 / math.pi, shift) + _rounder("float64")
    n, r = rounded - _rounder("float64") - shift, wide
    for piece in _PI_PIECES[: 4 if x.dtype == "float64" else 3]:
        r = fma(n, -piece, r)
    r = r.cast(x.dtype)
    value = fma(r * r * r, _horner(r * r, COEFFICIENTS["sin", x.dtype]), r)
    value = _at_most(_at_least(select((_bits(rounded) & 1).cast("bool"), -value, value), -1), 1)
    return x.apply(
        "far_cos" if is_cosine else "far_sin", value if is_cosine else select(_equal(x, 0), x, value)
    )


def erf(x: Expr) -> Expr:
    size = _at_most(abs(x), 4 if x.dtype == "float32" else 6)  # erf rounds to 1 from there on
    near = fma(x, _horner(x * x, COEFFICIENTS["erf", x.dtype]), x)
    far = 1 - exp(-size * size) * _horner(1 - 4 / (size + 1), COEFFICIENTS["erfcx", x.dtype])
    return select(size < 1, near, far.apply("copysign", x))


def power(x: Expr, y: Expr) -> Expr:
    if not x.is_float:
        result, square = x.like(1), x
        for bit in range(y.source.bit_length() if y.op == "const" else 8 * ITEMSIZE[x.dtype]):
            result, square = select(((y >> bit) & 1).cast("bool"), result * square, result), square * square
        return result
    if x.dtype == "float64":
        return x.apply("libpow", y)
    logarithm, wide = log(abs(x).cast("float64")), y.cast("float64")
    size = exp(select(_equal(wide, 0) | _equal(logarithm, 0), wide.like(0), wide * logarithm)).cast(x.dtype)
    is_whole, is_even = (_equal(v.apply("trunc"), v) for v in (y, y * 0.5))
    signed = select(is_whole & ~is_even, size.apply("copysign", x), size)
    return select((x < 0) & (x > -math.inf) & ~is_whole, x.like(math.nan), signed)


def _integer_divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    # Division traps on 0 and on MIN / -1, so divide by 1 there.
    by_zero, negates = _equal(y, 0), _equal(y, -1) if x.dtype[0] == "i" else const(False, "bool")
    safe = select(by_zero | negates, y.like(1), y)
    quotient = x / safe
    remainder = x - quotient * safe
    rounds_down = remainder.apply("ne", 0) & ((remainder ^ safe) < 0)
    quotient = select(negates, -x, select(rounds_down, quotient - 1, quotient))
    return select(by_zero, x.like(0), quotient), select(rounds_down, remainder + safe, remainder)


def _float_divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    remainder = x.apply("fmod", y)
    rounds_down = ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))
    quotient = ((x - remainder) / y - rounds_down.cast(x.dtype)).apply("rint").apply("copysign", x / y)
    remainder = select(rounds_down, remainder + y, remainder).apply("copysign", y)
    return select(_equal(y, 0), x / y, quotient), remainder


def _divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    return _float_divmod(x, y) if x.is_float else _integer_divmod(x, y)


def _shift(x: Expr, y: Expr, op: str) -> Expr:
    """Shifting by the width or more is undefined in LLVM; NumPy shifts everything out."""
    last = 8 * ITEMSIZE[x.dtype] - 1
    gone = x >> last if op == "shr" and x.dtype[0] == "i" else x.like(0)
    return select((y >= 0) & (y <= last), x.apply(op, y & last), gone)


def _extreme(x: Expr, y: Expr, op: str) -> Expr:
    """Against a constant that is not NaN, one instruction lets NaN through."""
    if x.is_float and y.op == "const" and not math.isnan(y.source):
        return (_at_least if op == "maximum" else _at_most)(x, y.source)
    return x.apply(op, y)


def threefry(key: Expr, counter: Expr) -> Expr:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011). Each uint64 holds two words, the first one low."""
    (k0, k1), (x0, x1) = ((v.cast("uint32"), (v >> 32).cast("uint32")) for v in (key, counter))
    keys = [k0, k1, k0 ^ k1 ^ 0x1BD11BDA]
    x0, x1 = x0 + k0, x1 + k1
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = ((x1 << bits) | (x1 >> 32 - bits)) ^ x0
        x0, x1 = x0 + keys[block % 3], x1 + (keys[(block + 1) % 3] + block)
    return x0.cast("uint64") | (x1.cast("uint64") << 32)


def digamma(x: Expr) -> Expr:
    """Reflect to positive arguments, step up by 10, and use the asymptotic series."""
    wide = x.cast("float64")
    z = select(wide < 0, 1 - wide, wide)
    steps = sum((1 / (z + k) for k in range(1, 10)), 1 / abs(z))
    r = 1 / ((z + 10) * (z + 10))
    series = _horner(r, [1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12])
    result = log(z + 10) - 0.5 / (z + 10) - r * series - steps
    fraction = wide - wide.apply("rint")
    reflected = select(
        _equal(fraction, 0), z.like(math.nan), result - math.pi / (fraction * math.pi).apply("tan")
    )
    return select(wide < 0, reflected, select(_equal(wide, 0), -1 / wide, result)).cast(x.dtype)


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "log": log,
    "log2": log2,
    "log1p": log1p,
    "softplus": lambda x: _at_least(x, 0) + log1p(exp(-abs(x))),
    "log1mexp": lambda x: select(x < -LN2, log1p(-exp(x)), log(-expm1(x))),
    "ldexp": ldexp,
    "sin": lambda x: _sine(x, is_cosine=False),
    "cos": lambda x: _sine(x, is_cosine=True),
    "erf": erf,
    "pow": power,
    "digamma": digamma,
    "gammaln": lambda x: select(_equal(x, -math.inf), x, x.apply("lgamma")),  # as SciPy has it
    "threefry": threefry,
    "floordiv": lambda x, y: _divmod(x, y)[0],
    "mod": lambda x, y: _divmod(x, y)[1],
    "leftshift": lambda x, y: _shift(x, y, "shl"),
    "rightshift": lambda x, y: _shift(x, y, "shr"),
    "zeromul": lambda x, y: select(_equal(x, 0), x, x * y),
    "zerodiv": lambda x, y: select(_equal(x, 0), x, x / y),
    "sign": lambda x: select(x > 0, x.like(1), select(x < 0, x.like(-1), abs(x))),
    "isnan": lambda x: x.apply("ne", x),
    "isinf": lambda x: _equal(abs(x), math.inf) if x.is_float else const(False, "bool"),
    "maximum": lambda x, y: _extreme(x, y, "maximum"),
    "minimum": lambda x, y: _extreme(x, y, "minimum"),
}
