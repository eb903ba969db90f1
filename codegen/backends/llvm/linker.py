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


class ObjectCode(NamedTuple):
    objects: list[bytes]
    imports: list[str]  # the symbols that they need


# By the routines of a library, and their target. The compile lock guards both.
_pending: dict[tuple[tuple[str, ...], Target], Callable[[], ObjectCode]] = {}
_loaded: dict[tuple[tuple[str, ...], Target], Any] = {}


class Linker:
    """Compiles each shared routine once for the process, in the background while Python goes on."""

    def __init__(self, target: Target, cache: DiskCache) -> None:
        self.target, self.cache = target, cache

    def prepare(self, imports: Sequence[str]) -> None:
        """Start compiling the shared routines among `imports`."""
        for library in filter(None, map(_library_of, imports)):
            if (key := (library, self.target)) not in _loaded and key not in _pending:
                _pending[key] = self._start(library)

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
        given = {name: address for name, address in (known or {}).items() if address and name in code.imports}
        found = self.addresses([name for name in code.imports if name not in given])
        return jit.load(code.objects, given | found, list(exports))

    def addresses(self, imports: Sequence[str]) -> dict[str, int]:
        """Of those that the JIT does not find by itself. This links any shared routines among them."""
        self.prepare(imports)
        return {name: address for name in imports if (address := self._address(name)) is not None}

    def routine(self, name: str) -> int:
        """The address of a shared routine."""
        library = _library_of(name)
        assert library is not None
        if (key := (library, self.target)) not in _loaded:
            self.prepare([name])
            _loaded[key] = jit.keep_forever(self.link(_pending.pop(key)(), library))
        return int(_loaded[key][name])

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
