"""Turning LLVM IR into machine code, and loading that into the process."""

import atexit
import ctypes
import itertools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from symgraph_codegen.runtime.cache import key_for
from symgraph_codegen.runtime.lock import COMPILE_LOCK
from symgraph_codegen.target import WINDOWS_JIT, Target

# What code may need of the C library, whether the emitter calls it or LLVM does, in place of an instruction.
_MATHS = ("sin", "cos", "tan", "fmod", "floor", "ceil", "trunc", "rint", "round", "fma")
_MEMORY = ("memcpy", "memmove", "memset", "malloc", "free")
C_FUNCTIONS = (*_MEMORY, *_MATHS, *(f"{name}f" for name in _MATHS))

_translating: set[threading.Thread] = set()
_idle_machines: dict[Target, list[Any]] = defaultdict(list)


def _before_fork() -> None:
    """A child that is forked while another thread is inside llvmlite would hang."""
    COMPILE_LOCK.acquire()
    for thread in list(_translating):
        thread.join()
    # A thread that drops a function frees its code under llvmlite's own lock alone.
    _llvm().ffi.lib._lock.__enter__()


def _after_fork() -> None:
    _llvm().ffi.lib._lock.__exit__()
    COMPILE_LOCK.release()


@atexit.register
def _finish_compiling() -> None:
    """LLVM aborts if the process destroys its globals while a daemon thread is compiling."""
    with COMPILE_LOCK:
        for thread in list(_translating):
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)

_library_numbers = itertools.count()  # the JIT never lets a name be used again


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def llvm_version() -> tuple[int, ...]:
    return tuple(_llvm().llvm_version_info)


def cache_key(description: str, target: Target) -> str:
    return key_for(f"{llvm_version()}{description}", target)


def _machine(target: Target) -> Any:
    """An LLVM target machine that no other thread is using."""
    if _idle_machines[target]:
        return _idle_machines[target].pop()
    architecture = _llvm().Target.from_triple(target.triple)
    # See `_engine`: on Windows every address must have all of its 64 bits.
    reloc, model = ("static", "large") if target.triple.endswith(WINDOWS_JIT) else ("pic", "small")
    return architecture.create_target_machine(
        target.cpu, target.features, opt=2, reloc=reloc, codemodel=model
    )


@cache
def _engine() -> Any:
    # JITLink keeps an object's sections together, and reaches all else through stubs. The older linker,
    # RuntimeDyld, maps each section by itself, and aborts when two land over 2 GiB apart. On Windows,
    # llvmlite has only that one.
    return keep_forever(_llvm().create_lljit_compiler(use_jit_link=sys.platform != "win32"))


def keep_forever(resource: Any) -> Any:
    """The pool's threads run on while the interpreter shuts down, so what they use must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


class Translation(threading.Thread):
    """LLVM IR on its way to machine code, on a thread of its own, so that several can overlap."""

    def __init__(self, source: str, target: Target, as_text: bool = False) -> None:
        super().__init__(name="symgraph-compiler")
        self.target, self.as_text, self.code = target, as_text, b""
        # A context keeps every constant that it has seen, so each module gets its own.
        self.machine, self.context = _machine(target), _llvm().create_context()
        self.module = _llvm().parse_assembly(source, self.context)
        self.module.data_layout = str(self.machine.target_data)
        self.module.verify()  # the back end aborts the process on what this rejects
        _translating.add(self)
        try:
            self.start()
        except RuntimeError:  # the system allows no more threads, or Python 3.12 is shutting down
            self.run()

    def run(self) -> None:
        ffi = _llvm().ffi
        # This is `emit_object` without llvmlite's global lock: LLVM needs none between separate contexts.
        emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        with self.context, self.module, ffi.OutputString() as error:
            if buffer := emit(self.machine, self.module, int(not self.as_text), error):
                start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
                self.code = ctypes.string_at(start, size)
                ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        _idle_machines[self.target].append(self.machine)
        _translating.discard(self)

    def result(self) -> bytes:
        if self.ident is not None:
            self.join()
        if not self.code:
            raise RuntimeError(f"LLVM cannot generate code for {self.target.triple}")
        return self.code


def running_translations() -> int:
    return len(_translating)


def assembly(source: str, target: Target) -> str:
    with COMPILE_LOCK:
        return Translation(source, target, as_text=True).result().decode()


@cache
def _c_runtime() -> dict[str, int]:
    """The C functions for which the JIT's own search could find a wrong address.

    On Windows it takes a name from any loaded DLL, and ntdll and msvcrt have older versions of many of these.
    """
    if sys.platform != "win32":
        return {}
    library = ctypes.CDLL("ucrtbase")
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in C_FUNCTIONS}


def load(objects: Sequence[bytes], imports: Mapping[str, int], exports: list[str]) -> Any:
    """A library that maps each export to its address. Dropping it frees the code."""
    builder = _llvm().JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name, address in {**_c_runtime(), **imports}.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    return builder.link(_engine(), f"library{next(_library_numbers)}")
