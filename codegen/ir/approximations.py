"""The elementary functions as branch-free arithmetic, which vectorises.

Each reduces its argument to a short interval, and evaluates a polynomial there. All are within 4 ulp.
`scripts/fit_polynomials.py` fits the coefficients.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from symgraph_codegen.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from symgraph_codegen.ir.coefficients import COEFFICIENTS
from symgraph_codegen.ir.expr import Expr, equal, fma, select


class _Format(NamedTuple):
    """The layout of an IEEE float, and ln 2 split into two floats of that type."""

    integer: DType  # of the same width
    unsigned: DType
    mantissa: int  # in bits
    bias: int
    ln2_high: float  # short enough that its product with any exponent is exact
    ln2_low: float


_FORMATS = {
    FLOAT32: _Format(INT32, UINT32, 23, 127, 0.693359375, -2.1219444005469057e-4),
    FLOAT64: _Format(INT64, UINT64, 52, 1023, 0.6931471803691238, 1.9082149292705877e-10),
}
LN2 = math.log(2)
MAX_REDUCED_ANGLE = 1 << 20
# These add up to pi. All but the last have 32 bits, so their products with n <= MAX_REDUCED_ANGLE are exact.
_PI_PIECES = (3.1415926534682512, 1.21542009963449e-10, 1.6667485834500445e-19, 2.5413117520279757e-29)


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with these coefficients, highest power first."""
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def _paired(x: Expr, coefficients: Sequence[float]) -> Expr:
    """As `horner`, but the odd and the even powers are two chains, which together take half the time."""
    odd, even = (horner(x * x, coefficients[::-1][start::2][::-1]) for start in (1, 0))
    return fma(odd, x, even)


def fitted(name: str, x: Expr) -> Expr:
    """The polynomial of this name in `COEFFICIENTS`."""
    return horner(x, COEFFICIENTS[name, x.dtype])


def _odd_series(name: str, x: Expr, square: Expr) -> Expr:
    return fma(square * x, fitted(name, square), x)


def product_error(x: Expr, y: Expr) -> Expr:
    """What rounding took from x * y. Each factor is split into halves, whose products are exact."""
    keep = -1 << _FORMATS[x.dtype].mantissa // 2 + 1
    x_high, y_high = ((_bits(v) & keep).bitcast(v.dtype) for v in (x, y))
    x_low, y_low = x - x_high, y - y_high
    return x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low


def _exact_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """The rounded sum, and what rounding took from it."""
    total = large + small
    return total, small - (total - large)


def _bits(x: Expr) -> Expr:
    return x.bitcast(_FORMATS[x.dtype].integer)


def at_least(x: Expr, low: float) -> Expr:
    return select(x.like(low) > x, x.like(low), x)


def at_most(x: Expr, high: float) -> Expr:
    return select(x.like(high) < x, x.like(high), x)


def _rounder(dtype: DType) -> float:
    """A sum with this number has no bits for a fraction, so its low bits hold the nearest integer."""
    return 1.5 * float(2 ** _FORMATS[dtype].mantissa)


def _in_low_bits(n: Expr, offset: int) -> Expr:
    """An integer that ends in the bits of n + offset. Rounding `n` may have made it already."""
    rounder = n.like(_rounder(n.dtype) + offset)
    return _bits(n.args[0] if n.op == "sub" and n.args[1] is rounder else n + rounder)


def _power_of_two(n: Expr, shift: int = 0) -> Expr:
    """2**(n + shift) for an integral float n, if that is a normal number."""
    form = _FORMATS[n.dtype]
    return (_in_low_bits(n, form.bias + shift) << form.mantissa).bitcast(n.dtype)


def ldexp(x: Expr, n: Expr) -> Expr:
    """x * 2**n for an integral float n, in two steps so that overflow and underflow round once."""
    form = _FORMATS[x.dtype]
    # The low bits of these two hold all of n with two biases, and half of it with one.
    whole = _in_low_bits(n, 2 * form.bias).bitcast(form.unsigned)
    half = whole >> 1
    first, second = ((part << form.mantissa).bitcast(x.dtype) for part in (half, whole - half))
    return x * first * second


def _exponent_range(x: Expr, unit: float) -> Expr:
    """`x` clamped just outside the range in which 2**(x / unit) is finite and not zero."""
    form = _FORMATS[x.dtype]
    return at_most(at_least(x, -(form.bias + form.mantissa + 2) * unit), (form.bias + 2) * unit)


def _reduced(x: Expr, shift: int | None = None) -> tuple[Expr, Expr]:
    """n and r such that x = n ln 2 + r and |r| <= ln 2 / 2.

    Rounding n does the first step of `_power_of_two(n, shift)`, or with no shift that of `ldexp`.
    """
    form = _FORMATS[x.dtype]
    rounder = _rounder(x.dtype) + form.bias + (form.bias if shift is None else shift)
    n = fma(x, 1 / LN2, rounder) - rounder
    return n, fma(n, -form.ln2_low, fma(n, -form.ln2_high, x))


def _exp_near_zero(r: Expr, scale: float = 1) -> Expr:
    series = _paired if r.dtype == FLOAT64 else horner  # float32's is too short to gain
    return fma(fma(series(r, [scale * c for c in COEFFICIENTS["exp", r.dtype]]), r, scale), r, scale)


def _expm1_near_zero(r: Expr) -> Expr:
    return fma(r * r, horner(r, COEFFICIENTS["expm1", r.dtype]), r)


def _known_sign(x: Expr, depth: int = 8) -> int:
    """1 if the expression shows that `x` is never below 0, -1 if never above, and otherwise 0."""
    if x.op == "const":
        return 1 if x.source > 0 else -1 if x.source < 0 else 0
    if x.op in ("abs", "sqrt"):
        return 1
    if not depth or x.op not in ("neg", "add", "mul", "div", "fma"):
        return 0
    first, *others = x.args
    if x.op == "neg":
        return -_known_sign(first, depth - 1)
    if x.op == "mul" and first is others[0]:
        return 1
    if x.op == "mul" and first.op == "neg":
        return -_known_sign(first.args[0] * others[0], depth - 1)
    if x.op == "fma":
        return _known_sign(first * others[0] + others[1], depth)
    if x.op == "div" and others[0].op != "const":  # the sign of a zero would matter
        return 0
    sign = _known_sign(others[0], depth - 1)
    signs = sign and sign * _known_sign(first, depth - 1)
    return signs if x.op != "add" else sign if signs > 0 else 0


def _decay(x: Expr) -> Expr:
    """exp(-x) for x >= 0, with the bits of `exp`. Half the range needs one clamp and one power of two."""
    form, shift = _FORMATS[x.dtype], 65  # an odd shift rounds the ties of n as no shift does
    n, r = _reduced(-at_most(x, (form.bias + form.mantissa + 2) * LN2), shift)
    return _exp_near_zero(r, 2.0**-shift) * _power_of_two(n, shift)


def exp(x: Expr) -> Expr:
    if _known_sign(x) < 0:
        return _decay(-x)
    n, r = _reduced(_exponent_range(x, LN2))
    return _exp_near_zero(r).apply("ldexp", n)


def exp2(x: Expr) -> Expr:
    x = _exponent_range(x, 1)
    n = x + _rounder(x.dtype) - _rounder(x.dtype)
    return _exp_near_zero((x - n) * LN2).apply("ldexp", n)


def expm1(x: Expr) -> Expr:
    n, r = _reduced(at_least(_exponent_range(x, LN2), -50))
    half, small = _power_of_two(at_most(n, _FORMATS[x.dtype].bias + 1), -1), _expm1_near_zero(r)
    large = fma(half, small, half - 0.5) * select(n > _FORMATS[x.dtype].bias + 1, x.like(math.inf), 2)
    return select(equal(n, 0), small.apply("copysign", x), large)


def tanh(x: Expr) -> Expr:
    """Products of subnormal numbers are slow. So a tiny x is raised, and tanh(x) <= x restores it."""
    size, tiny = abs(x), 2.0 ** (4 - _FORMATS[x.dtype].bias // 2)
    n, r = _reduced(at_most(fma(size, 2, tiny), 50), shift=0)
    power = _power_of_two(n)
    rise = fma(power, _expm1_near_zero(r), power - 1)
    ratio = rise / (rise + 2)
    return select(size < ratio, size, ratio).apply("copysign", x)


def _hyperbolic(x: Expr, sign: int) -> Expr:
    """(exp(|x|) + sign exp(-|x|)) / 2, by the addition theorem for |x| = n ln 2 + r."""
    n, r = _reduced(at_most(abs(x), (_FORMATS[x.dtype].bias + 3) * LN2))
    series = COEFFICIENTS["expm1", x.dtype]  # of odd length, so it starts at an even power
    cosh_rise, sinh = r * r * horner(r * r, series[::2]), fma(r * r * r, horner(r * r, series[1::2]), r)
    decay = _power_of_two(at_most(n, 40) * -2) * sign
    return (fma(decay + 1, cosh_rise, (1 - decay) * sinh) + (decay + 1)).apply("ldexp", n - 1)


def sinh(x: Expr) -> Expr:
    return _hyperbolic(x, -1).apply("copysign", x)


def cosh(x: Expr) -> Expr:
    return _hyperbolic(x, 1)


def _split(x: Expr, may_be_subnormal: bool = True) -> tuple[Expr, Expr]:
    """n and f, where x = (1 + f) * 2**n and 1 + f is within a factor of sqrt(2) of 1."""
    form, unit = _FORMATS[x.dtype], 2.0 ** _FORMATS[x.dtype].mantissa
    offset, lowest = x.like(unit + form.bias), _bits(x.like(math.sqrt(0.5)))
    if may_be_subnormal:
        is_subnormal = x < 2.0 ** (1 - form.bias)
        x, offset = (
            select(is_subnormal, x * unit, x),
            select(is_subnormal, x.like(unit + form.bias + form.mantissa), offset),
        )
    # The exponent field of `bits` is n + bias. As the low bits of `unit`, it is a float with no conversion.
    bits = _bits(x) + (_bits(x.like(1)) - lowest)
    field = (bits.bitcast(form.unsigned) >> form.mantissa).bitcast(form.integer)
    n = (field | _bits(x.like(unit))).bitcast(x.dtype) - offset
    return n, ((bits & (1 << form.mantissa) - 1) + lowest).bitcast(x.dtype) - 1


def _log_parts(x: Expr, may_be_subnormal: bool = True) -> tuple[Expr, Expr]:
    """n and log(1 + f), for the n and f of `_split`."""
    n, f = _split(x, may_be_subnormal)
    return n, _log1p_near_zero(f)


def _log1p_near_zero(f: Expr) -> Expr:
    coefficients = COEFFICIENTS["log", f.dtype]
    if f.dtype == FLOAT32:
        return fma(f * f, _paired(f, coefficients), f)
    # A division shortens the series: log(1 + f) = 2 atanh(s), with s = f / (2 + f).
    s = f / (f + 2)
    return fma(-s, fma(-(s * s), _paired(s * s, coefficients), f), f)


def _precise_log(x: Expr) -> tuple[Expr, Expr]:
    """The log of a positive float64 to about 64 bits, as a sum. It is n ln 2 + 2 s + 2 s**3 / 3 + ..."""
    (n, f), form = _split(x), _FORMATS[FLOAT64]
    below, below_low = _exact_sum(x.like(2), f)
    inverse = 1 / below
    s = f * inverse
    s_low = fma(-s, below_low, f - s * below - s.apply("product_error", below)) * inverse
    square, cube = s * s, s * s * s
    cube_low = fma(s.apply("product_error", s), s, square.apply("product_error", s))
    third_low = fma(cube_low, 2 / 3, fma(cube, 2.0**-53 / 3, cube.apply("product_error", 2 / 3)))
    rest = fma(s_low * 2, fma(square, square, square) + 1, fma(n, form.ln2_low, third_low))
    high, first_low = _exact_sum(n * form.ln2_high, s * 2)
    high, second_low = _exact_sum(high, cube * (2 / 3))
    return _exact_sum(high, fma(cube * square, fitted("precise_log", square), rest + first_low + second_low))


def _with_log_edges(x: Expr, result: Expr) -> Expr:
    edge = select(equal(x, 0), x.like(-math.inf), math.nan)
    return select(x > 0, select(x < math.inf, result, x), edge)


def log(x: Expr) -> Expr:
    n, fraction = _log_parts(x)
    return _with_log_edges(x, fma(n, LN2, fraction))


def log2(x: Expr) -> Expr:
    n, fraction = _log_parts(x)
    return _with_log_edges(x, fma(fraction, 1 / LN2, n))


def log10(x: Expr) -> Expr:
    """The extra bits make the result exact at the powers of ten."""
    inverse, inverse_low = 0.4342944819032518, 1.098319650216765e-17  # these add up to 1 / ln 10
    if x.dtype == FLOAT32:
        return (log(x.cast(FLOAT64)) * inverse).cast(FLOAT32)
    high, low = _precise_log(x)
    rest = fma(low, inverse, fma(high, inverse_low, high.apply("product_error", inverse)))
    return _with_log_edges(x, high * inverse + rest)


def log1p(x: Expr) -> Expr:
    u = x + 1
    n, fraction = _log_parts(u, may_be_subnormal=False)
    lost = (x - (u - 1)) / u  # the rounding error of 1 + x, relative to u
    return select(equal(u, 1), x, _with_log_edges(u, fma(n, LN2, fraction + lost)))


def log1p_of_fraction(x: Expr) -> Expr:
    """For 0 <= x <= 1, log(1 + x) needs no rounded 1 + x: a large one is ln 2 + log(1 + (x - 1) / 2)."""
    is_large = x > math.sqrt(2) - 1
    f = select(is_large, fma(x, 0.5, -0.5), x)
    return select(is_large, x.like(LN2), 0) + _log1p_near_zero(f)


_HUGE = 2.0**60  # from here on arcsinh(x) and arccosh(x) are log(2 x), and a square may overflow


def arcsinh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    rise = select(size > _HUGE, size, size + square / ((square + 1).apply("sqrt") + 1))
    return (log1p(rise) + select(size > _HUGE, x.like(LN2), 0)).apply("copysign", x)


def arccosh(x: Expr) -> Expr:
    rise = select(x > _HUGE, x, x - 1 + ((x - 1) * (x + 1)).apply("sqrt"))
    return select(x < 1, x.like(math.nan), log1p(rise) + select(x > _HUGE, x.like(LN2), 0))


def arctanh(x: Expr) -> Expr:
    return (log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).apply("copysign", x)


def _reduced_angle(x: Expr, turns: float, shift: float) -> tuple[Expr, Expr]:
    """Cody-Waite reduction to x = (n - shift) turns pi + r, for the nearest n: r, and whether n is odd."""
    r = x.cast(FLOAT64)
    rounded = fma(r, 1 / (turns * math.pi), shift) + _rounder(FLOAT64)
    n = rounded - _rounder(FLOAT64) - shift
    for piece in _PI_PIECES[: 4 if x.dtype == FLOAT64 else 3]:
        r = fma(n, -piece * turns, r)
    return r.cast(x.dtype), (_bits(rounded) & 1).cast(BOOL)


def sine_near_zero(r: Expr) -> Expr:
    """For |r| <= pi / 2."""
    return _odd_series("sin", r, r * r)


def _sine(x: Expr, *, is_cosine: bool) -> Expr:
    r, is_odd = _reduced_angle(x, 1, 0.5 if is_cosine else 0.0)
    value = sine_near_zero(r)
    return at_most(at_least(select(is_odd, -value, value), -1), 1)


def sin(x: Expr) -> Expr:
    return x.apply("far_sin", select(equal(x, 0), x, _sine(x, is_cosine=False)))


def cos(x: Expr) -> Expr:
    return x.apply("far_cos", _sine(x, is_cosine=True))


def tan(x: Expr) -> Expr:
    r, is_odd = _reduced_angle(x, 0.5, 0.0)
    value = _odd_series("tan", r, r * r)
    return x.apply("far_tan", select(equal(x, 0), x, select(is_odd, -1 / value, value)))


def _small_arcsin(x: Expr) -> Expr:
    """arcsin(|x|) up to 1/2, and beyond that arccos(|x|) / 2, which is arcsin(sqrt((1 - |x|) / 2))."""
    is_small = abs(x) <= 0.5
    square = select(is_small, x * x, (1 - abs(x)) * 0.5)
    return _odd_series("arcsin", select(is_small, abs(x), square.apply("sqrt")), square)


def arcsin(x: Expr) -> Expr:
    angle = _small_arcsin(x)
    return select(abs(x) <= 0.5, angle, fma(angle, -2, math.pi / 2)).apply("copysign", x)


def arccos(x: Expr) -> Expr:
    angle = _small_arcsin(x)
    steep = select(x < 0, fma(angle, -2, math.pi), angle * 2)
    return select(abs(x) <= 0.5, math.pi / 2 - angle.apply("copysign", x), steep)


def _first_quadrant(slope: Expr, is_steep: Expr) -> Expr:
    angle = _odd_series("arctan", slope, slope * slope)
    return select(is_steep, math.pi / 2 - angle, angle)


def arctan(x: Expr) -> Expr:
    return _first_quadrant(select(abs(x) > 1, 1 / abs(x), abs(x)), abs(x) > 1).apply("copysign", x)


def arctan2(y: Expr, x: Expr) -> Expr:
    is_steep = abs(y) > abs(x)
    slope = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x))
    slope = select(equal(abs(x), abs(y)), select(equal(x, 0), x.like(0), 1), slope)  # 0 / 0 and inf / inf
    angle = _first_quadrant(slope, is_steep)
    return select(_bits(x) < 0, math.pi - angle, angle).apply("copysign", y)


def erf(x: Expr) -> Expr:
    size = at_most(abs(x), 4 if x.dtype == FLOAT32 else 6)  # erf rounds to 1 from there on
    near = fma(x, horner(x * x, COEFFICIENTS["erf", x.dtype]), x)
    far = 1 - exp(-size * size) * horner(1 - 4 / (size + 1), COEFFICIENTS["erf_far", x.dtype])
    return select(size < 1, near, far.apply("copysign", x))


def _precise_power(x: Expr, y: Expr) -> Expr:
    """x**y for a float64 x >= 0. It is within 1 ulp, and exact if the result is representable."""
    high, low = _precise_log(x)
    exponent = select(equal(y, 0) | equal(x, 1), x.like(0), y * _with_log_edges(x, high))
    is_plain = (abs(exponent) < 750) & exponent.apply("ne", 0)
    exponent_low = select(is_plain, fma(y, low, y.apply("product_error", high)), 0)
    exponent, form = _exponent_range(exponent, LN2), _FORMATS[FLOAT64]
    n, _ = _reduced(exponent)
    r, r_low = _exact_sum(fma(n, -form.ln2_high, exponent), fma(n, -form.ln2_low, exponent_low))
    linear, linear_low = _exact_sum(x.like(1), r)
    return (linear + fma(r * r, fitted("expm1", r), fma(r_low, linear, linear_low))).apply("ldexp", n)


def power(x: Expr, y: Expr) -> Expr:
    """exp(y log x) magnifies the error of the log, so the log has more bits than the result."""
    if x.dtype == FLOAT64:
        size = _precise_power(abs(x), y)
    else:
        logarithm, wide = log(abs(x).cast(FLOAT64)), y.cast(FLOAT64)
        size = exp(select(equal(wide, 0) | equal(logarithm, 0), wide.like(0), wide * logarithm)).cast(x.dtype)
    is_whole, is_even = (equal(v.apply("trunc"), v) for v in (y, y * 0.5))
    signed = select(is_whole & ~is_even, size.apply("copysign", x), size)
    return select((x < 0) & (x > -math.inf) & ~is_whole, x.like(math.nan), signed)
