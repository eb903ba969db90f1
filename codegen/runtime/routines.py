"""Finding the C functions that programs import. A name is looked up when code is loaded, never before."""

import ctypes
import sys
import threading
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np

from symgraph_codegen.ir.scalar_ops import SCIPY_PREFIX

_FFT_GUFUNCS = "numpy.fft._pocketfft_umath"
_UFUNC_LOOPS = object.__basicsize__ + 16  # where NumPy 2's PyUFuncObject has `functions`


@cache
def routine_address(name: str) -> int:
    """`name` is a Cython module and a function that it exports, as in "scipy.linalg.cython_lapack.dgetrf".

    Or it is one of NumPy's FFT gufuncs and the dtype of an inner loop, as in "numpy.fft.irfft.float32".
    """
    if name.startswith("numpy.fft."):
        return _inner_loop(*name.split(".")[-2:])
    module, _, function = name.rpartition(".")
    return capsule_pointer(cython_module(module).__pyx_capi__[function])


@cache
def cython_module(name: str) -> Any:
    """One of SciPy's tables of C functions, without its package: `scipy.linalg` takes 0.2 s to import."""
    package = name.rpartition(".")[0]
    # This way takes no import lock, so a thread that imported the package meanwhile would get half a module.
    threads = set(threading.enumerate()) - {threading.current_thread()}
    is_alone = all(thread.name.startswith("symgraph-") for thread in threads)
    found = find_spec(package) if is_alone and package not in sys.modules else None
    spec = found and PathFinder.find_spec(name, found.submodule_search_locations)
    if not (spec and spec.loader):
        return import_module(name)
    spec.loader.exec_module(module := module_from_spec(spec))
    if package not in sys.modules:
        # A later import must run, to make it an attribute of the package. Cython then gives the same module.
        sys.modules.pop(name, None)
    return module


def _inner_loop(name: str, dtype: str) -> int:
    """0 if the gufunc does not list such a loop."""
    ufunc = getattr(import_module(_FFT_GUFUNCS), name)
    factors = [types[1] for types in ufunc.types]
    table = ctypes.c_void_p.from_address(id(ufunc) + _UFUNC_LOOPS).value
    if not table or np.dtype(dtype).char not in factors:
        return 0
    return ctypes.c_void_p.from_address(table + 8 * factors.index(np.dtype(dtype).char)).value or 0


@cache
def has_fft_loops() -> bool:
    """Whether this NumPy's private FFT gufuncs are as `algorithms.fourier` expects."""
    names = ("fft", "ifft", "rfft_n_even", "rfft_n_odd", "irfft")
    try:
        signatures = {getattr(import_module(_FFT_GUFUNCS), name).signature for name in names}
    except (ImportError, AttributeError):
        return False
    if not signatures <= {"(n),()->(m)", "(m),()->(n)"}:
        return False
    # The two directions share one loop, which reads a bool from its last argument.
    return all(
        all(_inner_loop(name, dtype) for name in names)
        and _inner_loop("fft", dtype) == _inner_loop("ifft", dtype)
        for dtype in ("float32", "float64")
    )


def special_function_address(symbol: str) -> int:
    """A function of `scipy.special` on two doubles. It ignores a third argument, and needs no GIL.

    Cython exports a function for each combination of types, so the signature picks among them.
    """
    name = symbol.removeprefix(SCIPY_PREFIX)
    exported = import_module("scipy.special.cython_special").__pyx_capi__
    for key in (name, f"__pyx_fuse_0{name}", f"__pyx_fuse_1{name}"):
        if key in exported and _capsule_name(exported[key]).startswith(b"double (double, double, int"):
            return capsule_pointer(exported[key])
    raise ImportError(f"this version of SciPy does not export {name} as a C function of two doubles")


def _capsule_name(capsule: object) -> Any:
    """Bytes, or None for a capsule with no name."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    return prototype(("PyCapsule_GetName", ctypes.pythonapi))(capsule)


def capsule_pointer(capsule: object) -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _capsule_name(capsule)))


def uses_blas(name: str) -> bool:
    """Whether the routine could start the threads of SciPy's BLAS."""
    return name.startswith("scipy.linalg.")
