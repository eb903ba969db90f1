"""Make a t-SNE map of a table's rows, and save its coordinates and a picture."""

import argparse
import codecs
import csv
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from symgraph import manifold
from symgraph.configuration import MODES
from symgraph.manifold.extra import require

if TYPE_CHECKING:
    from symgraph.cli.tables.table import Table

_PICTURES = ["png", "svg", "pdf"]
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="CSV, TSV, a workbook, Parquet, Feather, .h5ad, .mtx, a 10x folder, .npy, .npz or IDX "
        "(default: digits)",
    )

    add = parser.add_argument_group("columns, each by name or by number from 1").add_argument
    add("--labels", metavar="COLUMN", help="colour the map by this column, and do not use it as a feature")
    add("--labels-file", type=Path, metavar="PATH", help="a vector or a table; --labels picks its column")
    add("--color", "--colour", metavar="NAME", help="colour the map by this column, even if it is a feature")
    add("--ignore", action="append", default=[], metavar="COLUMN", help="copy it to the CSV, and no more")
    add("--keep", action="append", default=[], metavar="COLUMN", help="use it even if it looks like an id")

    add = parser.add_argument_group("reading a table").add_argument
    add("--sheet", help="a workbook's sheet, by name or number (default: the largest)")
    add("--use", metavar="NAME", help="an array of an .npz, or in an .h5ad such as X_pca, a layer or raw")
    add("--sep", type=_separator, help="the separator: one character, tab or space")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--skip-rows", type=_count, default=0, metavar="N", help="rows above the table")
    add("--encoding", type=_encoding, default="utf-8-sig", help="such as cp1252 or utf-16 (default: UTF-8)")
    add("--drop-row", type=_count, action="append", default=[], metavar="N", help="such as units or totals")

    group = parser.add_argument_group("preparing the data, in this order")
    add = group.add_argument
    add("--transpose", action="store_true", help="map the columns, as for a table of genes by cells")
    either = group.add_mutually_exclusive_group().add_argument
    either("--drop-incomplete", action="store_true", help="leave out rows with a missing number")
    either("--impute", action="store_true", help="fill in a missing number with its column's median")
    add("--log1p", action="store_true", help="take log(1 + x), as for counts")
    add("--standardize", action="store_true", help="scale each column to variance 1")
    add("--pca", type=_positive, metavar="N", help="first reduce the columns to N principal components")

    add = parser.add_argument_group("the map").add_argument
    add("--perplexity", type=float, default=30.0, help="about how many neighbours a point has (default: 30)")
    add("--metric", default="euclidean", help="euclidean (the default), cosine, precomputed, manhattan ...")
    methods = ["auto", "exact", "sparse", "barnes_hut", "fft"]
    add("--method", default="auto", choices=methods, help="(default: by size)")
    add("--dimensions", type=_positive, default=2, metavar="N", help="the page shows three (default: 2)")
    add("--iterations", type=_positive, default=1000, metavar="N", help="(default: 1000)")
    add("--seed", type=_count, default=0, metavar="N", help="(default: 0)")
    add("--mode", choices=MODES, help="cuda runs on an NVIDIA GPU (default: llvm)")

    add = parser.add_argument_group("output").add_argument
    add(
        "-o",
        "--output",
        type=Path,
        metavar="PATH",
        help="the CSV; pictures go beside it (default: NAME.tsne.csv)",
    )
    add("--svg", action="store_true", help="also save the picture as SVG")
    add("--pdf", action="store_true", help="also save the picture as PDF")
    add("--html", action="store_true", help="also save a page to zoom, turn and recolour; it holds the data")
    add("--html-map-only", action="store_true", help="the same, but it holds only the map and its colours")
    add("-q", "--quiet", action="store_true", help="show no progress bars")


def run(arguments: argparse.Namespace) -> None:
    try:
        require("sklearn", "psutil", "pandas", "matplotlib")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            _make_map(arguments)
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"symgraph tsne: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _make_map(arguments: argparse.Namespace) -> None:
    from symgraph.cli.outputs.colours import colouring_of
    from symgraph.cli.outputs.coordinates import write_coordinates
    from symgraph.cli.outputs.page import write_page
    from symgraph.cli.outputs.picture import write_pictures
    from symgraph.cli.preparing import prepared

    arguments.html |= arguments.html_map_only
    _check_flags(arguments)
    outputs = _outputs(arguments)
    table = _read(arguments)
    size, columns = table.features.shape
    if size < 2 or columns < 1:
        raise ValueError(f"a map needs at least 2 rows and 1 feature, but there are {size} and {columns}")
    with _errors_naming(arguments.file):
        rows = prepared(table, arguments)
        colouring = colouring_of(table, arguments.color or table.labels)

    start = time.perf_counter()
    model = manifold.TSNE(
        arguments.dimensions,
        perplexity=arguments.perplexity,
        max_iter=arguments.iterations,
        metric=arguments.metric,
        init="random" if arguments.metric == "precomputed" else "pca",
        method=arguments.method,
        random_state=arguments.seed,
        mode=arguments.mode,
        verbose=not arguments.quiet and sys.stderr.isatty(),
    )
    points = model.fit_transform(rows)
    how = f"{model.method_}, {time.perf_counter() - start:.1f} s"
    print(f"{size:,} rows, {columns:,} features: KL {model.kl_divergence_:.3f} ({how})")

    title = f"t-SNE of {_name(arguments.file) if arguments.file else 'handwritten digits'} ({size:,} rows)"
    write_coordinates(outputs["csv"], points, table)
    write_pictures([outputs[kind] for kind in _PICTURES if kind in outputs], points, colouring, title)
    if "html" in outputs:
        contents = write_page(outputs["html"], points, table, colouring, title, arguments.html_map_only)
        if not arguments.html_map_only:
            _say(f"{contents} To share a page without them, pass --html-map-only")
    print(f"saved {', '.join(map(str, outputs.values()))}")


def _check_flags(arguments: argparse.Namespace) -> None:
    def refuse(names: str, reason: str) -> None:
        for name in names.split():
            if getattr(arguments, name.replace("-", "_")):
                raise ValueError(f"--{name} {reason}")

    if arguments.labels_file:
        refuse("drop-row drop-incomplete", "cannot be used with --labels-file")
    if arguments.metric == "precomputed":
        refuse("standardize pca log1p impute", "needs features, and not precomputed distances")
    if arguments.file is None:
        refuse("ignore keep drop-row sheet use transpose", "applies to a FILE, and none was given")
    if arguments.file is None and arguments.labels_file is None:
        refuse("labels", "applies to a FILE, and none was given")


def _name(path: Path) -> str:
    return Path(os.path.abspath(path)).name  # "." has one too


def _outputs(arguments: argparse.Namespace) -> dict[str, Path]:
    """The path for each kind of file to save. A bad path fails now, before the fit."""
    name = _name(arguments.file) if arguments.file else "digits"
    if arguments.file and not arguments.file.is_dir():
        name = Path(re.sub(r"(?i)\.gz$", "", name)).stem
    given = arguments.output or Path()
    if given.is_dir():
        given /= f"{name}.tsne.csv"
    kinds, suffix = ["csv", *_PICTURES, "html"], given.suffix.lower()[1:]
    stem = given.with_suffix("") if suffix in kinds else given
    if not stem.parent.is_dir():
        raise ValueError(f"there is no folder {stem.parent} to save in")
    wanted = [kind for kind in kinds if kind in ("csv", "png", suffix) or getattr(arguments, kind)]
    paths = {kind: Path(f"{stem}.{kind}") for kind in wanted}
    sources = [path for path in (arguments.file, arguments.labels_file) if path]
    if arguments.file and arguments.file.is_dir():
        sources += [*arguments.file.glob("*.mtx*"), *arguments.file.glob("*.tsv*")]
    is_ours = stem.suffix == ".tsne" or _holds_a_map(paths["csv"])
    for path in filter(Path.exists, paths.values()):
        if path.is_dir():
            raise ValueError(f"{path} is a folder: choose another name with --output")
        for source in filter(path.samefile, sources):
            raise ValueError(f"the output would overwrite {source}: choose another with --output")
        if not is_ours and path != given:
            raise ValueError(
                f"{path} is no earlier result, and would be overwritten: choose another --output"
            )
    return paths


def _holds_a_map(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(5) == "tsne0"


def _read(arguments: argparse.Namespace) -> "Table":
    from symgraph.cli.formats import files
    from symgraph.cli.tables.table import Flags

    flags = Flags(**{field.name: getattr(arguments, field.name) for field in fields(Flags)})
    with _errors_naming(f"{arguments.file}, transposed" if flags.transpose else arguments.file):
        own = replace(flags, labels=None) if arguments.labels_file else flags  # --labels then picks from that
        table = files.read(arguments.file, own) if arguments.file else files.digits()
    if arguments.labels_file:
        with _errors_naming(arguments.labels_file):
            files.add_labels(table, arguments.labels_file, Flags(flags.labels, encoding=flags.encoding))
    return table


@contextmanager
def _errors_naming(path: Path | str | None) -> Iterator[None]:
    """Start the message of each input error with the name of the file."""
    try:
        yield
    except UnicodeError as error:
        remedy = "name its encoding, such as --encoding cp1252 or --encoding utf-16"
        raise ValueError(f"{path}: {error}. If it is text, {remedy}") from None
    except csv.Error as error:
        raise ValueError(f"{path}: a quotation mark may not be closed ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}" if path else error) from None


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _separator(text: str) -> str:
    if len(separator := _SEPARATOR_NAMES.get(text.lower(), text)) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one character, tab or space")
    return separator


def _encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is no encoding that Python knows") from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)
