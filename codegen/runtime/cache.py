"""The on-disk cache of machine code.

An entry is one file: a checksum, then the value. It is written under another name and then renamed, so there
is no lock. Whatever goes wrong with the disk or with an entry, the result is a miss.

An entry gets run, so nothing is used that another user could have written. On POSIX, a file's owner and
permission bits tell that. Windows has no such bits, so there the checksum takes a secret of this user's.
"""

import hashlib
import marshal
import os
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numpy as np

from symgraph_codegen.target import Target

_SHARDS = 16  # each has its own share of the limit, so that a write lists few files
_CHECKSUM_BYTES = _SECRET_BYTES = 32
_UNFINISHED = "tmp"  # starts the name of an entry that is being written; a key is hexadecimal
_ABANDONED_SECONDS = 600  # an unfinished entry this old was left by a process that was killed


def _modules(folder: Traversable) -> Iterator[Traversable]:
    for item in sorted(folder.iterdir(), key=lambda item: item.name):
        if item.name.endswith((".py", ".pyc")):
            yield item
        elif item.is_dir() and item.name != "__pycache__":
            yield from _modules(item)


@cache
def _compiler() -> bytes:
    """A digest of all that generates code, in a folder or a zip file. It is empty if that cannot be read."""
    with suppress(OSError):
        if modules := [module.read_bytes() for module in _modules(resources.files("symgraph_codegen"))]:
            versions = repr((sys.version, np.__version__)).encode()
            return hashlib.sha256(b"".join([versions, *modules])).digest()
    return b""


def key_for(description: str, target: Target) -> str:
    return hashlib.sha256(_compiler() + f"{target}{description}".encode()).hexdigest()


@cache
def _secret() -> bytes | None:
    """It is kept in the local application data, which is private. None if it cannot be kept there."""
    if sys.platform != "win32":
        return b""
    import platformdirs

    with suppress(OSError):
        path = Path(platformdirs.user_data_dir("symgraph", appauthor=False), "cache-secret")
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):  # on Windows a rename replaces nothing, so the first process wins
                _write_then_rename(path, os.urandom(_SECRET_BYTES), os.rename)
        if len(secret := path.read_bytes()) == _SECRET_BYTES:
            return secret
        path.unlink()  # it is damaged, and the next process makes another
    return None


def _checksum(key: str, payload: bytes) -> bytes:
    """LLVM loads an object with an altered byte, which then computes a wrong number."""
    return hashlib.blake2b(key.encode() + payload, digest_size=_CHECKSUM_BYTES, key=_secret() or b"").digest()


def _write_then_rename(path: Path, data: bytes, rename: Callable[[str, Path], None]) -> None:
    descriptor, unfinished = tempfile.mkstemp(".entry", _UNFINISHED, path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        rename(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user and root can change a file or folder. On Windows, see `_secret`."""
    if sys.platform == "win32":
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _resolve(folder: str | os.PathLike[str] | None) -> Path | None:
    """None if it would lie in a home folder and there is none."""
    try:
        if not folder:
            import platformdirs

            folder = platformdirs.user_cache_dir("symgraph", appauthor=False)
        return Path(folder).expanduser()
    except RuntimeError:
        return None


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str] | None, limit: int) -> None:
        """A limit of 0 bytes turns it off."""
        self.folder, self.limit = _resolve(folder), limit

    @property
    def problem(self) -> str | None:
        """Why the cache cannot be used, or None."""
        if self.folder is None:
            return "there is no home folder; set SYMGRAPH_CACHE_DIR"
        if not _compiler():
            return (
                "the compiler cannot read its own source, so it cannot tell its code from another version's"
            )
        if _secret() is None:
            return "its secret cannot be kept in the local application data"
        with suppress(OSError):
            if not _is_private(self.folder.stat()):
                return "other users can write to the folder, and its contents would be run"
        return None

    def _path(self, key: str) -> Path | None:
        if self.folder is None or not self.limit or self.problem:
            return None
        return self.folder / f"code-{key[0]}" / f"{key}.entry"

    def get(self, key: str) -> Any:
        with suppress(OSError):
            if (path := self._path(key)) is None or not _is_private(path.parent.stat()):
                return None
            with path.open("rb") as file:
                # Check the open file: whoever can write to a folder above could swap the path meanwhile.
                entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
            if entry[:_CHECKSUM_BYTES] == _checksum(key, payload := entry[_CHECKSUM_BYTES:]):
                with suppress(OSError):
                    os.utime(path)
                return marshal.loads(payload)
        return None

    def put(self, key: str, value: Any) -> None:
        payload, path = marshal.dumps(value), self._path(key)
        if path is None or len(payload) > self.limit // _SHARDS:
            return
        with suppress(OSError):
            for folder in (path.parent.parent, path.parent):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if not _is_private(folder.stat()):
                    return
            _write_then_rename(path, _checksum(key, payload) + payload, os.replace)
            self._trim(path.parent)

    def _trim(self, shard: Path) -> None:
        """Drop abandoned files, and the entries that were used longest ago."""
        files, total = {path: path.stat() for path in shard.glob("*.entry")}, 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            total += files[path].st_size
            is_old = time.time() - files[path].st_mtime > _ABANDONED_SECONDS
            if total > self.limit // _SHARDS or (is_old and path.name.startswith(_UNFINISHED)):
                with suppress(OSError):  # it is gone, or on Windows another process has it open
                    path.unlink()

    def entries(self) -> list[Path]:
        return [] if self.folder is None else list(self.folder.glob("code-?/*.entry"))
