"""The on-disk cache of machine code.

An entry is one file: a checksum, then the value. It is written under another name and then renamed, so there
is no lock. Whatever goes wrong with the disk or with an entry, the result is a miss.
"""

import hashlib
import marshal
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from codegen.runtime.jit import llvm_version
from codegen.target import Target

_SHARDS = 16  # each has its own share of the limit, so that a write lists few files
_CHECKSUM_BYTES = 32


@cache
def _compiler() -> bytes:
    """A digest of all that generates code."""
    digest = hashlib.sha256(repr((llvm_version(), sys.version, np.__version__)).encode())
    for path in sorted(Path(__file__).parents[1].glob("**/*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def key_for(description: str, target: Target) -> str:
    return hashlib.sha256(_compiler() + f"{target}{description}".encode()).hexdigest()


def _checksum(key: str, payload: bytes) -> bytes:
    """LLVM loads an object with an altered byte, which then computes a wrong number."""
    return hashlib.sha256(key.encode() + payload).digest()


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str] | None, limit: int) -> None:
        """A limit of 0 bytes turns it off."""
        self.folder = Path(folder or platformdirs.user_cache_dir("symgraph", appauthor=False)).expanduser()
        self.limit = limit

    def _path(self, key: str) -> Path:
        return self.folder / f"code-{key[0]}" / f"{key}.entry"

    def get(self, key: str) -> Any:
        with suppress(OSError):
            entry = self._path(key).read_bytes() if self.limit else b""
            if entry[:_CHECKSUM_BYTES] == _checksum(key, payload := entry[_CHECKSUM_BYTES:]):
                with suppress(OSError):
                    self._path(key).touch()
                return marshal.loads(payload)
        return None

    def put(self, key: str, value: Any) -> None:
        payload, path = marshal.dumps(value), self._path(key)
        if len(payload) > self.limit // _SHARDS:
            return
        with suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # what it holds gets run
            path.parent.mkdir(0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".entry", delete=False) as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(file.name, path)
            self._trim(path.parent)

    def _trim(self, shard: Path) -> None:
        """Drop the entries that were used longest ago."""
        files, total = {path: path.stat() for path in shard.glob("*.entry")}, 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            total += files[path].st_size
            if total > self.limit // _SHARDS:
                path.unlink(missing_ok=True)

    def entries(self) -> list[Path]:
        return list(self.folder.glob("code-?/*.entry"))
