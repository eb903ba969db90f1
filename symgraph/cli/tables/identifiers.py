"""Telling a column of record numbers from a column of measurements."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from symgraph.manifold.arrays import Array, rescaled, sample

_ID_NAME = re.compile(r"(?i:id|index|unnamed: 0|.*[ _.-]id)|.*[a-z]I[Dd]")
_RECORDS = (
    "accession|account|animal|barcode|case|client|customer|donor|employee|individual|invoice|item|member|mrn"
    "|order|participant|patient|person|phone|record|respondent|row|sample|serial|sku|specimen|ssn|student"
    "|subject|ticket|transaction|user|zip"
)
_RECORD_NAME = re.compile(
    rf"({_RECORDS}) ?(id|no|nr|num|number|code)?|(.* )?(no|nr|#|code|key|identifier)|number"
)
_QUANTITY_NAME = re.compile(
    r"\b(amount|area|balance|cost|count|distance|duration|income|length|mass|population|price|revenue|salary"
    r"|sales|size|total|volume|weight)s?\b|[(\[].+[)\]]$"  # or a unit in brackets
)
_FEWEST_TO_JUDGE = 10  # rows; a few whole numbers are distinct by chance
_LONG = 1000


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def may_name_records(name: str) -> bool:
    return is_id_name(name) or bool(_RECORD_NAME.fullmatch(_words(name)))


def is_record_number(name: str, values: Array) -> bool:
    """The name and the values must both suggest it, since `patient` may also head a column of 0 and 1."""
    values = values[np.isfinite(values)]
    if not (_RECORD_NAME.fullmatch(_words(name)) and len(values) and _are_whole(values)):
        return False
    return bool(_are_distinct(values) or values.min() >= _LONG)


def numbers_rows(values: Any) -> bool:
    """Whether the series counts the rows."""
    steps = values.diff().iloc[1:]
    counts_up = ((steps == 1) | (steps == np.diff(values.index))).all()  # a dropped row leaves a gap
    return bool(len(values) > 3 and counts_up and values.iloc[0] % 1 == 0)


def suspects(features: Array, names: Sequence[str]) -> list[str]:
    """The columns whose values look like record numbers, and that vary more than all the others together."""
    if len(features) < _FEWEST_TO_JUDGE or not names:
        return []
    rows = sample(features)
    is_suspect = np.array(
        [
            _look_like_record_numbers(rows[:, k], len(features)) and not _QUANTITY_NAME.search(_words(name))
            for k, name in enumerate(names)
        ]
    )
    variances = rescaled(rows).var(axis=0)
    rest = variances[~is_suspect].sum()
    found = np.flatnonzero(is_suspect & (variances > rest)).tolist()
    return [] if is_suspect.all() else [names[k] for k in found]


def _look_like_record_numbers(values: Array, size: int) -> bool:
    """Record numbers are long or nearly consecutive. Unlike counts and amounts, they have no long tail."""
    if not (_are_whole(values) and _are_distinct(values)):
        return False
    is_long_or_consecutive = values.max() >= _LONG or np.ptp(values) < 2 * size
    return bool(is_long_or_consecutive and np.median(values) >= values.max() / 5)


def _are_whole(values: Array) -> bool:
    """Every float from 2**64 up is whole, and is too long for a record number."""
    return bool(((values >= 0) & (values < 2.0**64) & (values % 1 == 0)).all())


def _are_distinct(values: Array) -> bool:
    """A few records may have been entered twice."""
    return len(np.unique(values)) >= 0.9 * len(values)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z#])|[ _.-]+", " ", name).strip().lower()
