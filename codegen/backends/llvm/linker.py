"""Linking programs to the routines that they share, and the CPython wrapper to the interpreter."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from symgraph_codegen.backends.llvm import cpython, jit
from symgraph_codegen.backends.llvm.abi import NATIVE
from symgraph_codegen.backends.llvm.threads import POOL
from symgraph_codegen.ir.scalar_ops import SCIPY_PREFIX
from symgraph_codegen.runtime.cache import DiskCache
from symgraph_codegen.runtime.routines import routine_address, special_function_address
from symgraph_codegen.target import Target

RUNTIME = ("entry", "dispatch", "pool_worker")
CALLBACKS = ("callback.density", "callback.transform", "callback.release")

_loaded: dict[tuple[tuple[str, ...], Target], Any] = {}


class ObjectCode(NamedTuple):
    objects: list[bytes]
    imports: list[str]  # the symbols that they need


class Linker:
    """Compiles each shared routine once for the process, in the background while Python goes on."""

    def __init__(self, target: Target, cache: DiskCache) -> None:
        self.target, self.cache = target, cache
        self.pending: dict[tuple[str, ...], Callable[[], ObjectCode]] = {}

    def prepare(self, imports: Sequence[str]) -> None:
        """Start compiling the shared routines among `imports`."""
        for library in filter(None, map(_library_of, imports)):
            if (library, self.target) not in _loaded and library not in self.pending:
                self.pending[library] = self._start(library)

    def _start(self, library: tuple[str, ...]) -> Callable[[], ObjectCode]:
        key = jit.cache_key(str(library), self.target)
        if cached := self.cache.get(key):
            return lambda: ObjectCode(*cached)
        from symgraph_codegen.backends.llvm.routines import routines_module  # a warm cache spares this import

        module = routines_module(library, self.target)
        translation = jit.Translation(str(module), self.target)

        def finish() -> ObjectCode:
            code = ObjectCode([translation.result()], module.imports)
            self.cache.put(key, tuple(code))
            return code

        return finish

    def link(self, code: ObjectCode, exports: Sequence[str], known: Mapping[str, int] | None = None) -> Any:
        self.prepare(code.imports)
        addresses = {name: (known or {}).get(name) or self._address(name) for name in code.imports}
        found = {name: address for name, address in addresses.items() if address is not None}
        return jit.load(code.objects, found, list(exports))

    def routine(self, name: str) -> int:
        """The address of a shared routine, which must have been prepared."""
        library = _library_of(name)
        assert library is not None
        if (library, self.target) not in _loaded:
            _loaded[library, self.target] = jit.keep_forever(self.link(self.pending[library](), library))
        return int(_loaded[library, self.target][name])

    def _address(self, name: str) -> int | None:
        """None for a function of the C library, which the JIT finds by itself."""
        if _library_of(name):
            return self.routine(name)
        if name.startswith(NATIVE):
            return routine_address(name.removeprefix(NATIVE))
        if name.startswith(SCIPY_PREFIX):
            return special_function_address(name)
        known = cpython.object_addresses() | {"pool_state": ctypes.addressof(POOL.words)}
        return known.get(name) or (cpython.function_address(name) if name.startswith("Py") else None)


def _library_of(name: str) -> tuple[str, ...] | None:
    """The routines that are compiled together with this one. None if it is not a shared routine."""
    for library in (RUNTIME, CALLBACKS):
        if name in library:
            return library
    return (name,) if "." in name and not name.startswith(NATIVE) else None
