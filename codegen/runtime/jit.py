"""Turning LLVM IR into machine code, and loading that into the process."""

import ctypes
import itertools
import os
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from codegen.target import Target

# Guards llvmlite and the table of interned expressions. A child forked while another thread held it
# would hang, so fork waits for it.
COMPILE_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILE_LOCK.acquire, after_in_parent=COMPILE_LOCK.release, after_in_child=COMPILE_LOCK.release
    )

_library_numbers = itertools.count()  # the JIT never lets a name be used again


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def _machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


@cache
def _engine(is_x86: bool) -> Any:
    # The older linker can abort on AArch64.
    return keep_forever(_llvm().create_lljit_compiler(use_jit_link=not is_x86))


def keep_forever(resource: Any) -> Any:
    """The pool's threads run on while the interpreter shuts down, so what they use must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


def _translate(source: str, target: Target, emit: str) -> Any:
    llvm = _llvm()
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.data_layout = str(_machine(target).target_data)
        module.verify()  # the back end aborts the process on what this rejects
        return getattr(_machine(target), emit)(module)


def machine_code(source: str, target: Target) -> bytes:
    return bytes(_translate(source, target, "emit_object"))


def assembly(source: str, target: Target) -> str:
    with COMPILE_LOCK:
        return str(_translate(source, target, "emit_assembly"))


def load(code: bytes, target: Target, imports: Mapping[str, int], exports: list[str]) -> Any:
    """A library that maps each export to its address. Dropping it frees the code."""
    builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    return builder.link(_engine(target.is_x86), f"library{next(_library_numbers)}")
