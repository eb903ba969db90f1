"""Everything that the source of mode="numba" imports. Each works in compiled code and in the interpreter."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.extending import overload, register_jitable
from numpy.lib.stride_tricks import as_strided

from symgraph_codegen.backends.python.calling import Failed, Reads, Writes, view
from symgraph_codegen.ir.scalar_ops import SCIPY_PREFIX
from symgraph_codegen.ir.stages import PASSED
from symgraph_codegen.runtime.routines import special_function_address

__all__ = ["PASSED", "Failed", "Reads", "Writes", "view"]

# Dividing by zero gives inf, not an exception. The wrapper for C would only add compile time.
_jit: dict[str, Any] = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}

# LLVM 22 searches each short loop for a CRC. That takes exponential time in an unrolled chain of minima.
if binding.llvm_version_info[0] >= 22:
    binding.set_option("symgraph", "--disable-loop-idiom-hashrecognize")


def __getattr__(name: str) -> Any:
    """The types, and the functions of floats that NumPy has under their opcodes, or SciPy in C."""
    if name.startswith("_"):
        raise AttributeError(name)
    return _scipy_routine(name) if name.startswith(SCIPY_PREFIX) else getattr(np, name)


@cache
def _scipy_routine(name: str) -> Callable[[float, float], Any]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_double, ctypes.c_int)
    routine = prototype(special_function_address(name))
    return register_jitable(lambda x, y: np.float64(routine(x, y, 0)))


def kernel(function: Callable[..., None]) -> Any:
    """Compile now, for the annotated types, so that compilation cannot fail in the middle of a call."""
    types = [
        numba.int64
        if x is int
        else numba.types.Array(numba.from_dtype(np.dtype(x.dtype.name)), 1, "C", not x.is_written)
        for x in function.__annotations__.values()
    ]
    return numba.njit(numba.void(*types), **_jit)(function)


def scalar(function: Callable[..., Any]) -> Any:
    return numba.njit(**_jit)(function)


def _special(name: str, compiled: Callable[[float], float]) -> Callable[[Any], Any]:
    """A function that NumPy lacks. The interpreter uses SciPy: `math` raises at poles and widens float32."""

    def function(x: Any) -> Any:
        return getattr(import_module("scipy.special"), name)(x)

    overload(function)(lambda x: lambda x: compiled(x))
    return function


erf, erfc = _special("erf", math.erf), _special("erfc", math.erfc)


def integer_power(x: Any, y: Any) -> Any:
    """A loop, where the decomposition of pow would give numba a branch to compile for each bit of `y`."""
    result, one = type(x)(1), type(y)(1)
    while y > 0:
        if y & one:
            result = type(x)(result * x)
        x, y = type(x)(x * x), type(y)(y >> one)
    return result


def matrix(buffer: Any, start: int, strides: tuple[int, int], shape: tuple[int, int]) -> Any:
    """A contiguous copy, for the BLAS."""
    steps = strides[0] * buffer.itemsize, strides[1] * buffer.itemsize
    return as_strided(buffer[start:], shape, steps).copy()


def put_matrix(buffer: Any, start: int, strides: tuple[int, int], values: Any, add: bool) -> None:
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            at = start + row * strides[0] + column * strides[1]
            buffer[at] = buffer[at] + values[row, column] if add else values[row, column]


def merge_sort(buffer: Any, starts: tuple[int, ...], length: int, keep: int) -> None:
    """A key has a word in the row at each of `starts`. Each merge stops once it has the `keep` least."""
    words, width = len(starts), 1
    merged = np.empty((min(length, keep), words), buffer.dtype)
    while width < length:
        for first in range(0, length - width, 2 * width):
            i, j = first, first + width
            left_end, right_end = i + min(width, keep), min(j + min(width, keep), length)
            count = min(left_end - i + right_end - j, keep)
            for n in range(count):
                takes_left = j == right_end
                if i < left_end and j < right_end:
                    word = starts[0] if buffer[starts[0] + i] != buffer[starts[0] + j] else starts[-1]
                    takes_left = buffer[word + i] <= buffer[word + j]
                for w in range(words):
                    merged[n, w] = buffer[starts[w] + (i if takes_left else j)]
                i, j = (i + 1, j) if takes_left else (i, j + 1)
            for n in range(count):
                for w in range(words):
                    buffer[starts[w] + first + n] = merged[n, w]
        width *= 2


register_jitable(merge_sort)
register_jitable(integer_power)
register_jitable(matrix)
register_jitable(put_matrix)
