"""Refusing files that are damaged or too large, and naming a library that is missing."""

import gzip
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from symgraph.cli.tables.table import InputError
from symgraph.manifold.methods import available_bytes

# Tables of counts compress up to about a hundredfold, and a run of one byte a thousandfold.
_GREATEST_RATIO = 250
_ALWAYS_ALLOWED = 100_000_000
_STEP = 1 << 24  # bytes to unpack between checks of the size
_UNPACK = "If it is not damaged, unpack it, or save it without compression and without empty rows"


def check_size(expanded: int, stored: int, remedy: str = _UNPACK) -> None:
    """Refuse a file in which `stored` bytes stand for `expanded` bytes of memory, if that is too many."""
    amount = f"{expanded // 1_000_000:,} MB"
    if expanded > max(_GREATEST_RATIO * stored, _ALWAYS_ALLOWED):
        raise InputError(f"it would take over {amount}, from only {stored:,} bytes. {remedy}")
    if expanded > available_bytes() // 2:
        raise InputError(f"it would take over {amount}, more than half of the free memory: map a part of it")


def contents(path: Path) -> bytes:
    """The file's bytes, unpacked if it is a .gz."""
    check_size(size := path.stat().st_size, size)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    content = io.BytesIO()
    with reading("a .gz file"), path.open("rb") as packed, gzip.open(packed) as file:
        while content.write(file.read(_STEP)):
            check_size(content.tell(), packed.tell())
    return content.getvalue()


def archive(content: bytes) -> zipfile.ZipFile:
    """A zip file, if its members are of a reasonable size."""
    with reading("a workbook or an .npz archive"):
        result = zipfile.ZipFile(io.BytesIO(content))
    check_size(sum(member.file_size for member in result.infolist()), len(content))
    return result


@contextmanager
def reading(kind: str, library: str | None = None) -> Iterator[None]:
    """Turn whatever a reader raises into an input error. `library` must be installed."""
    if library and find_spec(library) is None:
        raise InputError(f"reading {kind} needs {library}. To install it, run:\n  pip install {library}")
    try:
        yield
    except (InputError, ImportError):
        raise
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"it cannot be read as {kind}, and may be damaged or cut short: {error}") from None
