"""SciPy's OpenBLAS and Intel's MKL, as tables of addresses for `symgraph_codegen.backends.llvm.gemm`."""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from symgraph_codegen.backends.llvm import gemm
from symgraph_codegen.backends.llvm.jit import keep_forever
from symgraph_codegen.backends.llvm.matmul.base import MatmulBackend, Unusable, Version, self_test
from symgraph_codegen.runtime.routines import cython_module, routine_address


def _new_table() -> Any:
    table = keep_forever((ctypes.c_uint64 * gemm.TABLE_WORDS)())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(_forget_callers, table))
    return table


def _forget_callers(table: Any) -> None:
    """Restore the thread count in a forked child, which lacks the threads that were about to."""
    saved = ctypes.c_int32(table[gemm.SAVED_THREADS]).value
    if saved and (table[gemm.CALLERS] or table[gemm.LOCK]):
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(table[gemm.SET_THREADS])(saved)
    table[gemm.LOCK] = table[gemm.CALLERS] = 0


_SCIPY_TABLE = _new_table()  # matmuls and calls of LAPACK share one count of callers


@cache
def scipy_table_address() -> int:
    """For `blas.enter`. The table stays empty if SciPy's BLAS is not an OpenBLAS that we can limit."""
    blas = OpenBLAS()
    with suppress(Unusable, OSError):
        blas._load()
    return blas.table_address


class Blas(MatmulBackend):
    def __init__(self, table: Any) -> None:
        self.table, self.table_address = table, ctypes.addressof(table)

    def _self_test(self) -> None:
        for dtype, word in (("float32", gemm.SGEMM), ("float64", gemm.DGEMM)):
            self_test(self.name, dtype, "F", partial(_multiply, self.table[word]))


def _multiply(address: int, result: Any, left: Any, right: Any) -> None:
    (m, depth), n, (one, zero) = left.shape, right.shape[1], np.array([1, 0], left.dtype)
    arrays = list(
        map(np.asarray, [ord("T"), ord("N"), n, m, depth, one, right, depth, left, depth, zero, result, n])
    )
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(address)(*(x.ctypes.data for x in arrays))


def _function(library: ctypes.CDLL, names: Sequence[str], missing: str) -> Any:
    """The first of these that it has. SciPy's build puts a prefix on some of OpenBLAS's names."""
    for name in names:
        if found := getattr(library, f"scipy_{name}", None) or getattr(library, name, None):
            return found
    raise Unusable(missing)


def _blas_behind(extension: str | None) -> ctypes.CDLL:
    """A library in which to look up the functions of the BLAS that this extension of SciPy's has loaded."""
    if sys.platform == "win32":  # elsewhere, a look-up in a library also searches those that it links
        loaded = import_module("threadpoolctl").ThreadpoolController().select(internal_api="openblas")
        for controller in loaded.lib_controllers:
            library = ctypes.CDLL(controller.filepath)
            # NumPy has an OpenBLAS of its own, whose names end in "64_".
            if hasattr(library, "scipy_openblas_get_config") or hasattr(library, "openblas_get_config"):
                return library
    return ctypes.CDLL(extension)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _version_in(banner: str) -> Version:
    found = re.search(r"\d+(\.\d+)+", banner)
    if found is None:
        raise Unusable(f"it names no version: {banner!r}")
    return tuple(map(int, found[0].split(".")))


class OpenBLAS(Blas):
    """It frees no resources: SciPy shares its buffers, and another thread may be using them."""

    name, oldest = "openblas", (0, 3, 27)  # the first with openblas_set_num_threads_local

    def __init__(self) -> None:
        super().__init__(_SCIPY_TABLE)

    def _load(self) -> Version:
        wrappers = cython_module("scipy.linalg.cython_blas")
        library = _blas_behind(wrappers.__file__)
        configuration = _function(library, ["openblas_get_config"], "this SciPy is not built on OpenBLAS")
        configuration.restype = ctypes.c_char_p
        self._banner: str = configuration().decode()
        self._require_version(version := _version_in(self._banner))
        # In spite of its name, the first is for the whole process too. SciPy's DLL on Windows lacks it.
        setters = "openblas_set_num_threads_local", "openblas_set_num_threads"
        for word, names in ((gemm.GET_THREADS, ["openblas_get_num_threads"]), (gemm.SET_THREADS, setters)):
            self.table[word] = _address(_function(library, names, "it cannot limit its threads"))
        for word, name in ((gemm.SGEMM, "sgemm"), (gemm.DGEMM, "dgemm")):
            self.table[word] = routine_address(f"{wrappers.__name__}.{name}")
        return version

    def _details(self) -> str:
        return f"SciPy's {' '.join(self._banner.split())}"


_BRANCHES = {"off": 1, "auto": 2, "compatible": 3, "sse4_2": 8, "avx2": 10, "avx512": 12}  # from mkl_types.h
_STRICT, _ALL_SETTINGS, _SEQUENTIAL, _TOO_LATE = 0x10000, -1, 1, -8
_PARTS = ("core", "sequential", "def", *(() if sys.platform == "win32" else ("intel_lp64",)))
_RUNTIME = "mkl_rt*.dll" if sys.platform == "win32" else "*mkl_rt*"


class MKL(Blas):
    name, oldest = "mkl", (2021,)
    _loaded: ClassVar[dict[Path, ctypes.CDLL]] = {}

    def __init__(self, folder: str | None, reproducibility: str | None) -> None:
        super().__init__(_new_table())
        self._folder, self._reproducibility = folder, reproducibility

    def _find(self) -> Path:
        if self._folder is not None:
            root = Path(os.path.expanduser(self._folder))
            files = [x for inner in ("", "lib", "lib/intel64", "bin") for x in (root / inner).glob(_RUNTIME)]
        else:
            from importlib import metadata  # which is slow to import

            try:
                files = [Path(x.locate()) for x in metadata.files("mkl") or () if x.match(_RUNTIME)]
            except metadata.PackageNotFoundError:
                raise Unusable("it is not installed; pip install mkl, or set config.mkl_dir") from None
        if not files:
            raise Unusable(f"there is no mkl_rt library in {self._folder or 'the mkl package'}")
        path = max(files).resolve()
        # MKL ends the process if one of these is missing when it first looks for it.
        if missing := [part for part in _PARTS if not any(path.parent.glob(f"*mkl_{part}.*"))]:
            raise Unusable(f"{path.parent} lacks the mkl_{missing[0]} library")
        return path

    def _open(self, path: Path) -> ctypes.CDLL:
        if self._loaded and path not in self._loaded:
            raise Unusable(f"this process has already loaded another, {next(iter(self._loaded))}")
        if path not in self._loaded:
            is_ours, library = not _is_loaded(path), ctypes.CDLL(str(path))
            choose_layer = _function(library, ["MKL_Set_Threading_Layer"], f"{path} is not MKL")
            if is_ours:  # then it need never load OpenMP. One that NumPy loaded keeps its threads.
                choose_layer(_SEQUENTIAL)
            self._loaded[path] = library
        return self._loaded[path]

    def _load(self) -> Version:
        self._path = self._find()
        self._library = library = self._open(self._path)
        if self._reproducibility is not None:
            self._set_reproducibility(self._reproducibility)
        library.MKL_Get_Version_String(banner := ctypes.create_string_buffer(256), len(banner))
        self._version = _version_in(banner.value.decode())
        self.table[gemm.SGEMM], self.table[gemm.DGEMM] = _address(library.sgemm), _address(library.dgemm)
        self.table[gemm.SET_THREADS] = _address(library.MKL_Set_Num_Threads_Local)
        self.table[gemm.IS_PER_THREAD] = True
        return self._version

    def _set_reproducibility(self, mode: str) -> None:
        branch, _, flag = mode.lower().replace(" ", "").partition(",")
        if branch not in _BRANCHES or flag not in ("", "strict"):
            modes = ", ".join(_BRANCHES)
            raise Unusable(
                f'the reproducibility mode {mode!r} is not one of {modes}, with or without ",strict"'
            )
        wanted = _BRANCHES[branch] | (_STRICT if flag else 0)
        if self._library.MKL_CBWR_Get(_ALL_SETTINGS) != wanted and (
            status := self._library.MKL_CBWR_Set(wanted)
        ):
            why = (
                "must be set before MKL's first use"
                if status == _TOO_LATE
                else "does not suit this processor"
            )
            raise Unusable(f"the reproducibility mode {mode!r} {why}")

    def _details(self) -> str:
        settings, buffers = self._library.MKL_CBWR_Get(_ALL_SETTINGS), ctypes.c_int()
        branch = next(
            (name for name, x in _BRANCHES.items() if x == settings & ~_STRICT), settings & ~_STRICT
        )
        strict = ",strict" if settings & _STRICT else ""
        self._library.MKL_Mem_Stat.restype = ctypes.c_int64
        held = self._library.MKL_Mem_Stat(ctypes.byref(buffers))
        return (
            f"MKL {'.'.join(map(str, self._version))} in {self._path.parent}; "
            f"reproducibility {branch}{strict}; {held} bytes in buffers"
        )

    def free_resources(self) -> None:
        for library in self._loaded.values():
            library.MKL_Free_Buffers()


def _is_loaded(path: Path) -> bool:
    if sys.platform == "win32":
        handle_of = ctypes.WinDLL("kernel32").GetModuleHandleW
        handle_of.restype = ctypes.c_void_p
        return bool(handle_of(path.name))
    try:
        return bool(ctypes.CDLL(str(path), os.RTLD_NOLOAD))
    except OSError:
        return False
