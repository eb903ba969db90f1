"""Linking a module to the interpreter and to the routines that all programs share."""

import ctypes
from functools import cache
from typing import Any

from codegen.llvm import cpython
from codegen.llvm.arrays import define_array_routines
from codegen.llvm.builder import Module
from codegen.llvm.pool import define_pool_routines
from codegen.llvm.product import define_routine
from codegen.runtime import jit
from codegen.runtime.threads import POOL
from codegen.target import Target

_ARRAY_ROUTINES = ("bind_arrays", "allocate_outputs", "take_arena")
_POOL_ROUTINES = ("run_chunks", "poll_signals", "pool_worker")


def link(module: Module, exports: list[str]) -> Any:
    addresses = {name: _address(name, module.target) for name in module.imports}
    if "run_chunks" in addresses:
        POOL.start(_routines(_POOL_ROUTINES, module.target)["pool_worker"])
    imports = {name: address for name, address in addresses.items() if address is not None}
    return jit.load(jit.machine_code(str(module), module.target), module.target, imports, exports)


def _address(name: str, target: Target) -> int | None:
    """None for a function of the C library, which the JIT finds by itself."""
    for names in (_ARRAY_ROUTINES, _POOL_ROUTINES, *[(name,)] * ("." in name)):
        if name in names:
            return int(_routines(names, target)[name])
    known = cpython.object_addresses() | {"pool_state": ctypes.addressof(POOL.words)}
    return known.get(name) or (cpython.function_address(name) if name.startswith("Py") else None)


@cache
def _routines(names: tuple[str, ...], target: Target) -> Any:
    module = Module(target)
    if names == _ARRAY_ROUTINES:
        define_array_routines(module)
    elif names == _POOL_ROUTINES:
        define_pool_routines(module)
    else:
        define_routine(module, names[0])
    return jit.keep_forever(link(module, list(names)))
