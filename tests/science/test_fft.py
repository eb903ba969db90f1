import pickle

import numpy as np
import pytest
import scipy.fft

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import assert_same, compiled, derivative_checker, run


def pairs(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z


def signal(rng, name, shape):
    return rng.normal(size=shape) + (0 if name.startswith("r") else 1j * rng.normal(size=shape))


CASES = [
    ("fft", (3, 8), {}),
    ("fft", (5, 2), {"n": 7, "axis": 0, "norm": "ortho"}),
    ("ifft", (7,), {"n": 4, "norm": "forward"}),
    ("fft2", (2, 3, 4), {"s": (2, 6)}),
    ("ifft2", (3, 4), {}),
    ("fftn", (2, 3, 4), {"norm": "forward"}),
    ("ifftn", (2, 3, 4), {"axes": (2, 0), "norm": "ortho"}),
    ("rfftn", (6,), {}),
    ("rfftn", (2, 4, 3), {"s": (7, 3), "axes": (2, 0), "norm": "forward"}),
    ("rfft2", (2, 5, 5), {"s": (3, 8), "norm": "ortho"}),
    ("irfftn", (4,), {"norm": "forward"}),
    ("irfftn", (3, 2, 4), {"s": (5, 7), "axes": (2, 0)}),
    ("irfft2", (2, 4, 5), {"s": (3, 4), "norm": "ortho"}),
]


@pytest.mark.parametrize(("name", "shape", "options"), CASES)
def test_values_are_numpys_and_derivatives_are_right(name, shape, options, rng, mode):
    z = signal(rng, name, shape)
    expected = pairs(getattr(np.fft, name)(z, **options))

    def build(x):
        return getattr(T.fft, name)(x, **options)

    for dtype in ("float32", "float64"):
        assert_same(run(build, pairs(z).astype(dtype)), expected.astype(dtype))
    derivative_checker(lambda x: build(x) ** 2, pairs(z))(pairs(z))


@pytest.mark.parametrize("shape", [(6,), (2, 6), (2, 3, 5)])
@pytest.mark.parametrize("norm", [None, "ortho", "no_norm"])
def test_theanos_pair_skips_the_batch_axis(shape, norm, rng):
    x, axes = rng.normal(size=shape), tuple(range(len(shape) > 1, len(shape)))

    def build(x):
        spectrum = T.fft.rfft(x, norm)
        return [spectrum, T.fft.irfft(spectrum, norm, is_odd=shape[-1] % 2)]

    spectrum = np.fft.rfftn(x, axes=axes, norm=norm if norm == "ortho" else None)
    gain = np.prod([shape[a] for a in axes]) if norm == "no_norm" else 1
    assert_same(run(build, x), [pairs(spectrum), gain * x])


def test_a_convolution_of_any_length_compiles_once_and_pickles(rng):
    def convolve(x, y):
        s = [x.shape[0] + y.shape[0] - 1]
        return T.fft.irfftn(T.fft.multiply(T.fft.rfftn(x, s), T.fft.rfftn(y, s)), s)

    f = pickle.loads(pickle.dumps(compiled(convolve, [1.0], [1.0], symbolic=True)))
    for n, m in [(5, 3), (8, 3), (100, 30)]:
        x, y = rng.normal(size=n), rng.normal(size=m)
        assert_same(f(x, y), np.convolve(x, y))
    assert f.stats.variants == 1


def test_the_helpers(rng):
    z = signal(rng, "fft", (3, 4))

    def build(x):
        return [T.fft.conj(x), T.fft.as_complex(x[..., 0]), T.fft.fftshift(x, (0, 1)), T.fft.ifftshift(x, 0)]

    expected = [z.conj(), z.real + 0j, np.fft.fftshift(z), np.fft.ifftshift(z, 0)]
    assert_same(run(build, pairs(z)), [pairs(x) for x in expected])


def test_empty_batches_and_integers(mode):
    assert run(T.fft.rfft, np.zeros((0, 4))).shape == (0, 3, 2)
    assert_same(run(lambda x: T.fft.fft(x, 2), np.zeros((0, 2))), np.zeros((2, 2)))
    assert_same(run(T.fft.rfftn, np.array([1, 2])), [[3.0, 0], [-1, 0]])


def test_the_bits_do_not_depend_on_the_threads(rng):
    x = rng.normal(size=(3, 301, 302)).astype("float32")
    f = compiled(lambda x: T.fft.irfft2(T.fft.rfft2(x)), x)
    with sg.config.change_flags(num_threads=1):
        alone = f(x)
    with sg.config.change_flags(num_threads=3):
        np.testing.assert_array_equal(f(x), alone)


def test_a_back_end_of_scipy_fft_applies(rng):
    used = []

    class Backend:
        __ua_domain__ = "numpy.scipy.fft"

        @staticmethod
        def __ua_function__(method, args, kwargs):
            used.append(method.__name__)
            options = {key: kwargs[key] for key in kwargs.keys() - {"workers", "overwrite_x"}}
            return getattr(np.fft, method.__name__)(*args, **options)

    x = rng.normal(size=(4, 6))
    with scipy.fft.set_backend(Backend, only=True):
        assert_same(run(T.fft.rfft2, x), pairs(np.fft.rfft2(x)))
    assert used == ["rfft", "fftn"]


def test_errors(mode):
    with pytest.raises(ValueError, match=r"(?s)real and an imaginary part: 3 != 2.*built at"):
        run(T.fft.fft, np.zeros((4, 3)))
    with pytest.raises(ValueError, match="at 0 points"):
        run(T.fft.rfft, np.zeros((4, 0)))
    for real in (np.zeros(5), T.dvector()):
        with pytest.raises(ValueError, match="as_complex"):
            T.fft.fft(real)
    with pytest.raises(ValueError, match="distinct axes"):
        T.fft.rfftn(T.matrix(), axes=(0, -2))
    with pytest.raises(ValueError, match="2 axes, but 1 lengths"):
        T.fft.rfft2(T.matrix(), s=[4])
    with pytest.raises(ValueError, match="norm must be"):
        T.fft.rfft(T.matrix(), norm="unit")
