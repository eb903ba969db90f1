"""Process-wide settings, exposed as `symgraph.config`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

MODES = ("llvm", "numpy")
MAX_THREADS = 256
OBSERVERS: dict[str, Callable[[Any], None]] = {}  # settings that take effect at once


@dataclass(slots=True)
class Config:
    floatX: str = "float64"
    mode: str = "llvm"
    flush_denormals: bool = True
    num_threads: int | None = None  # None: every core that the process may use

    def __setattr__(self, name: str, value: Any) -> None:
        choices = {"floatX": ("float32", "float64"), "mode": MODES, "flush_denormals": (True, False)}
        if name in choices and value not in choices[name]:
            raise ValueError(f"config.{name} must be one of {choices[name]}, not {value!r}")
        if name == "num_threads" and value is not None and value not in range(1, MAX_THREADS + 1):
            raise ValueError(f"config.num_threads must be from 1 to {MAX_THREADS}, or None, not {value!r}")
        object.__setattr__(self, name, value)
        if name in OBSERVERS:
            OBSERVERS[name](value)

    @contextmanager
    def change_flags(self, **settings: Any) -> Iterator[None]:
        """Apply `settings` inside a `with` block."""
        before = {field.name: getattr(self, field.name) for field in fields(self)}
        try:
            for name, value in settings.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)


def _from_environment() -> Config:
    settings = Config()
    for name, parse in (("floatX", str.lower), ("mode", str.lower), ("num_threads", int)):
        variable = f"SYMGRAPH_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                setattr(settings, name, parse(text))
            except ValueError as error:
                raise ValueError(f"{variable}={text}: {error}") from None
    return settings


config = _from_environment()
