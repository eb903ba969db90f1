"""The error of the vector maths, in units in the last place."""

import mpmath
import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import run

FUNCTIONS = {
    "exp": (T.exp, mpmath.exp),
    "exp2": (T.exp2, lambda x: mpmath.power(2, x)),
    "expm1": (T.expm1, mpmath.expm1),
    "log": (T.log, mpmath.log),
    "log2": (T.log2, lambda x: mpmath.log(x, 2)),
    "log1p": (T.log1p, mpmath.log1p),
    "tanh": (T.tanh, mpmath.tanh),
    "sin": (T.sin, mpmath.sin),
    "cos": (T.cos, mpmath.cos),
    "tan": (T.tan, mpmath.tan),
    "log10": (T.log10, mpmath.log10),
    "sinh": (T.sinh, mpmath.sinh),
    "cosh": (T.cosh, mpmath.cosh),
    "arcsin": (T.arcsin, mpmath.asin),
    "arccos": (T.arccos, mpmath.acos),
    "arctan": (T.arctan, mpmath.atan),
    "arcsinh": (T.arcsinh, mpmath.asinh),
    "arccosh": (T.arccosh, mpmath.acosh),
    "arctanh": (T.arctanh, mpmath.atanh),
    "erf": (T.erf, mpmath.erf),
    "sigmoid": (T.nnet.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x))),
    "softplus": (T.nnet.softplus, lambda x: mpmath.log1p(mpmath.exp(x))),
    "log1mexp": (
        T.log1mexp,
        lambda x: mpmath.log1p(-mpmath.exp(x)) if x < -1 else mpmath.log(-mpmath.expm1(x)),
    ),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


@pytest.fixture(autouse=True)
def keep_subnormals():
    with sg.config.change_flags(flush_denormals=False):
        yield


def around(points, dtype):
    bits = np.array(points, dtype).view(f"int{8 * np.dtype(dtype).itemsize}")
    return (bits[:, None] + np.arange(-4, 5, dtype=bits.dtype)).ravel().view(dtype)


def edges(dtype):
    info = np.finfo(dtype)
    limits = [float(info.max), float(info.tiny), float(info.smallest_subnormal)]
    points = [
        *np.log(limits),
        *np.log2(limits),
        *limits,
        1,
        -1,
        np.sqrt(0.5),
        np.log(2) / 2,
        -np.log(2),
        0.5,
        2.0**60,
        np.log(limits[0]) + np.log(2),
        4,
        6,
        2**20,
    ]
    points += [k * np.pi / 2 for k in (1, 2, 3, 4, 29, 710, 204551, 667544)]
    return np.concatenate([around(points, dtype), np.array([0, -0.0, np.inf, -np.inf, np.nan], dtype)])


def worst_error(actual, exact_high, exact_low=0):
    """The exact value is `exact_high + exact_low`. NaN and the infinities must match exactly."""
    rounded = exact_high.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    unit = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max / 1.5)).astype("float64")
    return (abs(actual - exact_high - exact_low) / unit)[finite].max()


@each_function
@np.errstate(all="ignore")
def test_float32_is_within_4_ulp(name, instruction_set):
    x = np.concatenate([np.arange(0, 2**32, 1021).astype("uint32").view("float32"), edges("float32")])
    op = FUNCTIONS[name][0]
    assert worst_error(run(op, x), run(op, x.astype("float64"), mode="numpy")) <= 4


@each_function
@np.errstate(all="ignore")
def test_float64_is_within_4_ulp(name, instruction_set, rng):
    op, exact = FUNCTIONS[name]
    spread = np.exp(np.append(rng.uniform(-740, 7, 500), rng.uniform(7, 709, 200))) * rng.choice([-1, 1], 700)
    x = np.concatenate([rng.uniform(-2, 2, 2000), rng.uniform(-40, 40, 500), spread, edges("float64")])
    high, low = run(op, x, mode="numpy"), np.zeros_like(x)
    with mpmath.workdps(40):
        for k in np.flatnonzero(np.isfinite(high) & (abs(x) < 1e4)):
            low[k] = float(exact(mpmath.mpf(x[k])) - mpmath.mpf(high[k]))
    assert worst_error(run(op, x), high, low) <= 4


def test_float32_power_is_within_1_ulp(rng):
    x, y = rng.uniform(0, 50, 100_000).astype("float32"), rng.uniform(-20, 20, 100_000).astype("float32")
    with np.errstate(all="ignore"):
        assert worst_error(run(T.pow, x, y), x.astype("float64") ** y) <= 1


def test_float64_power_is_within_1_ulp(instruction_set, rng):
    x = np.concatenate(
        [rng.uniform(0.5, 2, 600), 1 + rng.normal(0, 1e-9, 100), np.exp(rng.uniform(-740, 709, 300))]
    )
    y = rng.uniform(-745, 709, 1000) / np.log(x)
    high = x**y
    with mpmath.workdps(40):
        low = [
            float(mpmath.mpf(u) ** v - w)
            for u, v, w in zip(x.tolist(), y.tolist(), high.tolist(), strict=True)
        ]
    assert worst_error(run(T.pow, x, y), high, np.array(low)) <= 1


def test_representable_powers_and_logarithms_are_exact(instruction_set):
    pairs = [(x, y) for x in range(2, 200) for y in range(53) if x**y < 2**53] + [(10, y) for y in range(23)]
    (x, y), powers = np.array(pairs, float).T, [float(x**y) for x, y in pairs]
    assert run(T.pow, x, y).tolist() == powers
    assert run(T.pow, x * x, x * 0 + 0.5).tolist() == x.tolist()
    assert run(T.log10, [float(f"1e{n}") for n in range(-307, 309)]).tolist() == list(range(-307, 309))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arctan2_is_within_4_ulp_and_keeps_the_signs_of_zeros(dtype, rng):
    special = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf])
    y, x = np.hstack(
        [rng.normal(size=(2, 9000)) ** 5, np.reshape(np.meshgrid(special, special), (2, -1))]
    ).astype(dtype)
    actual, expected = run(T.arctan2, y, x), np.arctan2(y.astype("float64"), x)
    assert worst_error(actual, expected) <= 3.5  # NumPy's own float64 result has half an ulp
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


ODD = [
    T.tanh,
    T.expm1,
    T.log1p,
    T.sin,
    T.erf,
    T.tan,
    T.sinh,
    T.arcsin,
    T.arctan,
    T.arcsinh,
    T.arctanh,
    T.erfinv,
]


@pytest.mark.parametrize("op", ODD)
def test_the_sign_of_zero_is_kept(op):
    assert np.signbit(run(op, [0.0, -0.0])).tolist() == [False, True]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_has_the_same_bits_where_its_argument_is_known_to_be_negative(dtype, instruction_set):
    values = np.r_[np.linspace(-28, 28, 20001), 0, 1e-30, 1e15, np.inf, np.nan].astype(dtype)
    x, y = T.vector(dtype=dtype), T.vector(dtype=dtype)
    exponents = [lambda v: -v * v, lambda v: -(abs(v) + v * v) / 2, lambda v: abs(v) - v * v]
    known = sg.function([x], [T.exp(exponent(x)) for exponent in exponents])(values)
    exp = sg.function([y], T.exp(y))
    with np.errstate(invalid="ignore"):
        for ours, exponent in zip(known, exponents, strict=True):
            np.testing.assert_array_equal(ours, exp(exponent(values)))
