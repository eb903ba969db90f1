"""Kernels that are equal but for their buffers are emitted once."""

import re
from unittest import mock

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen.backends.llvm.pipeline import Pipeline


def kernel_functions(f):
    return len(re.findall(r"define void @k[\d_]+\(", f.explain("source")))


@pytest.mark.parametrize("rows", [3, 700], ids=["on one thread", "in chunks"])
def test_like_layers_share_functions_and_keep_their_own_weights(rows, rng):
    x, values = T.dmatrix(), rng.normal(size=(64, 24, 24)) / 4
    h, weights = x, [sg.shared(value) for value in values]
    for W in weights:
        h = T.tanh(h @ W) + 0.5
    f = sg.function([sg.In(x, symbolic_axes={0: rows})], h, "llvm")
    expected = given = rng.normal(size=(rows, 24))
    for value in values:
        expected = np.tanh(expected @ value) + 0.5
    np.testing.assert_allclose(f(given), expected, atol=1e-9)
    assert kernel_functions(f) < f.stats.kernels


def test_kernels_that_differ_in_a_size_or_a_constant_are_kept_apart(rng):
    xs, W = [T.dmatrix() for _ in range(6)], sg.shared(rng.normal(size=(24, 24)) / 4)

    def chain(h, shift, tanh, W):
        for _ in range(16):
            h = tanh(h @ W) + shift
        return h

    shifts, given = [1, 1, 1, 2, 2, 3], [rng.normal(size=(5 + n, 24)) for n in range(6)]
    outputs = [chain(x, shift, T.tanh, W) for x, shift in zip(xs, shifts, strict=True)]
    f = sg.function([sg.In(x, symbolic_axes=[0]) for x in xs], outputs, "llvm")
    for found, x, shift in zip(f(*given), given, shifts, strict=True):
        np.testing.assert_allclose(found, chain(x, shift, np.tanh, W.get_value()), atol=1e-9)


def test_like_nests_share_a_function_wherever_they_are_in_an_array(rng):
    """Each step reads two rows, one from each end, so only the distance between those sets steps apart."""
    x, values = T.tensor("float64", shape=(64, 9)), rng.normal(size=(64, 9))

    def steps(x, m):
        h, sums = x[0], []
        for n in range(40):
            h = m.tanh(h[::-1] + x[n] - x[n + 1 + n % 7 // 6])
            sums.append(m.sum(h * x[n]) + m.sum(x[n, ::2]))
        return m.stack(sums)

    f = sg.function([x], steps(x, T), "llvm")
    np.testing.assert_allclose(f(values), steps(values, np), atol=1e-9)
    assert f.explain("source").count("@set_operands") > 0 and kernel_functions(f) < 30


def test_many_small_matmuls_that_cannot_fuse_are_not_a_kernel_each(rng):
    values = rng.normal(size=(40, 32, 32)).astype("float32")
    xs = [sg.shared(x) for x in values]
    f = sg.function([], [x.T @ x for x in xs], "llvm")
    np.testing.assert_allclose(f(), values.transpose(0, 2, 1) @ values, atol=1e-4)
    assert f.stats.kernels < 5


def test_a_batch_that_is_planned_far_too_small_for_shared_panels_gets_no_code_for_them(rng):
    x, W = T.fmatrix(), rng.normal(size=(48, 48)).astype("float32")
    f = sg.function([sg.In(x, symbolic_axes={0: 256})], T.tanh(x @ sg.shared(W)), "llvm")
    given = rng.normal(size=(5000, 48)).astype("float32")
    np.testing.assert_allclose(f(given), np.tanh(given @ W), atol=1e-4)
    assert f.stats.kernels == 1


def test_a_long_kernel_is_several_functions_and_its_equal_nests_are_one(rng):
    """The layers fuse into one kernel over blocks of rows. The first four are alike."""
    x, given = T.dmatrix(), rng.normal(size=(3001, 24))
    weights, biases = rng.normal(size=(12, 24, 24)) / 4, rng.normal(size=(12, 24))

    def net(h, m, weights, biases):
        for n, shift in enumerate([1, 1, 1, *range(1, 10)]):
            h = h @ weights[n] + biases[n]
            h = m.tanh(h) + m.log1p(h * h / shift)
        return h

    f = sg.function([x], net(x, T, [*map(sg.shared, weights)], [*map(sg.shared, biases)]), "llvm")
    np.testing.assert_allclose(f(given), net(given, np, weights, biases), atol=1e-9)
    source = f.explain("source")
    assert len(re.findall(r"define void @k\d+\.nest", source)) == 1
    assert len(re.findall(r"call void @k\d+\.nest", source)) == 4
    assert re.search(r"define void @k\d+\.part", source)


def test_kernels_that_compile_while_later_ones_are_emitted_link_into_one_program(rng):
    x, given = T.dvector(), rng.normal(size=40_000)

    def steps(h, m):
        for n in range(1, 5):
            h = m.tanh(h[::-1] / m.sum(m.exp(h / n))) + m.log1p(h * h)
        return h

    spy = mock.patch.object(Pipeline, "_start", autospec=True, side_effect=Pipeline._start)
    with spy as start, sg.config.change_flags(num_threads=3, cache_bytes=0):
        np.testing.assert_allclose(sg.function([x], steps(x, T), "llvm")(given), steps(given, np))
    assert start.call_count > 1
